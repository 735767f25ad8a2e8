#pragma once

#include <memory>

#include "compat/definition/inspector.hpp"
#include "device/device.hpp"
#include "ops/backend.hpp"

namespace twinfuse::native {

// Our own kernels, and cuBLASLt where it can be loaded.
std::shared_ptr<core::Backend> make_backend(core::Device& device);

// Works on the device's memory.
std::shared_ptr<core::Inspector> make_inspector();

}  // namespace twinfuse::native
