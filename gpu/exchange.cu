#include "gpu/exchange.hpp"
#include "gpu/launch.cuh"

namespace twinfuse::gpu {

void launch_exchange_half(const core::ExchangeHalf& half, Stream stream) {
  for_each(half, "The exchange kernel", stream);
}

}  // namespace twinfuse::gpu
