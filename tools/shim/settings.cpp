#include "shim/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

constexpr std::array<std::string_view, 4> kModeNames{"auto", "graph", "legacy", "check"};

ShimMode parse_mode(const std::string& word) {
  if (word.empty()) return ShimMode::kAuto;
  const auto* found = std::ranges::find(kModeNames, word);
  if (found == kModeNames.end())
    bad_param("TWINFUSE_FUSEDOPS is '", word, "'; use auto, graph, legacy or check.");
  return static_cast<ShimMode>(found - kModeNames.begin());
}

}  // namespace

std::string_view to_string(ShimMode mode) { return kModeNames.at(static_cast<std::size_t>(mode)); }

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string path_variable(const char* name) {
  std::string path = variable(name);
  for (std::size_t at = 0; (at = path.find("%p", at)) != std::string::npos;)
    path.replace(at, 2, std::to_string(getpid()));
  return path;
}

Settings read_settings() {
  return {parse_mode(variable("TWINFUSE_FUSEDOPS")), path_variable("TWINFUSE_FUSEDOPS_REPORT"),
          variable("NVIDIA_TF32_OVERRIDE") != "0"};
}

}  // namespace twinfuse::shim
