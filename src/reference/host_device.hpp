#pragma once

#include <memory>

#include "device/device.hpp"

namespace twinfuse::reference {

// Host memory. Streams are ignored: every call is complete on return.
std::shared_ptr<core::Device> make_host_device();

}  // namespace twinfuse::reference
