#pragma once

#include <memory>
#include <string>
#include <vector>

#include "compat/definition/inspector.hpp"
#include "device/device.hpp"
#include "ops/backend.hpp"

namespace twinfuse::compat {

// The backend that fills in where the chosen API cannot do an op.
inline constexpr std::string_view kHelper = "native";

// A device and what can run on it.
struct Platform {
  BackendChoice choice = BackendChoice::kAuto;  // kAuto only if there is more than one backend to mix.
  std::shared_ptr<core::Device> device = nullptr;
  std::shared_ptr<core::Inspector> inspector = nullptr;
  std::vector<std::shared_ptr<core::Backend>> backends = {};  // In the fixed order that holds without tuning.
  std::string remark = {};                                    // Why this device, if another was hoped for.

  // The device, and the versions of twinfuse and of the libraries that it loaded.
  std::string description() const;
};

// With kAuto, the CPU stands in for a missing GPU or cuDNN. Throws ErrorCode::kUnavailable otherwise.
Platform open_platform(BackendChoice choice, int device);

}  // namespace twinfuse::compat
