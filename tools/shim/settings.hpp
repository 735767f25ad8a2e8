// The shim's environment variables.
#pragma once

#include <string>
#include <string_view>

namespace twinfuse::shim {

enum class ShimMode { kAuto, kGraph, kLegacy, kCheck };

std::string_view to_string(ShimMode mode);

struct Settings {
  ShimMode mode = ShimMode::kAuto;
  std::string report_path = {};  // Empty writes none.
  bool tf32 = true;
};

// Empty if it is not set.
std::string variable(const char* name);
// The same, with each %p replaced by the process's id.
std::string path_variable(const char* name);
// Throws Refusal.
Settings read_settings();

}  // namespace twinfuse::shim
