#pragma once

#include <memory>

#include "device/device.hpp"

namespace twinfuse::gpu {

// -1 is the current device. Throws ErrorCode::kUnavailable, with the reason as a clause, if there is no GPU.
std::shared_ptr<core::Device> open_device(int index);

}  // namespace twinfuse::gpu
