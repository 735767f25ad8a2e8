#include "gpu/exchange.hpp"
#include "gpu/launch.cuh"

namespace twinfuse::gpu {

void launch_exchange_half(const core::ExchangeHalf& half, Stream stream) {
  for_each(half, "The exchange kernel", stream);
}

void launch_range_guard(const core::GuardRawSums& guard, Stream stream) {
  for_each(guard, "The range guard's kernel", stream);
}

}  // namespace twinfuse::gpu
