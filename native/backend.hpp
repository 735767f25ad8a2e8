#pragma once

#include <memory>

#include "core/backend.hpp"
#include "core/device.hpp"
#include "core/inspector.hpp"

namespace twinfuse::native {

// Our own kernels, and cuBLASLt where it can be loaded.
std::shared_ptr<core::Backend> make_backend(core::Device& device);

// Works on the device's memory.
std::shared_ptr<core::Inspector> make_inspector();

}  // namespace twinfuse::native
