#pragma once

#include "ops/exchange_half.hpp"

namespace twinfuse::gpu {

void launch_exchange_half(const core::ExchangeHalf& half, Stream stream);
void launch_range_guard(const core::GuardRawSums& guard, Stream stream);

}  // namespace twinfuse::gpu
