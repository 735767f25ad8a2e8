// The fixture of the suites that run on every backend.
#pragma once

#include <gmock/gmock.h>

#include <regex>

#include "support/gpu.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {

inline const auto kEveryBackend = ::testing::Values(BackendChoice::kReference, BackendChoice::kLegacy,
                                                    BackendChoice::kGraph, BackendChoice::kAuto);
inline const auto kEveryType = ::testing::Values(DType::kF16, DType::kBF16, DType::kF32);

inline std::string backend_name(const ::testing::TestParamInfo<BackendChoice>& info) {
  return std::string(to_string(info.param));
}

// They need compute capability 8.0, and a TWINFUSE_MAX_ARCH that allows it.
inline bool runs_portable_kernels(const std::string& device_description) {
  return !std::regex_search(device_description, std::regex("sm_7|MAX_ARCH=7"));
}

inline Context cpu() { return Context({.backend = BackendChoice::kReference}); }

class OnBackend : public ::testing::TestWithParam<BackendChoice> {
 protected:
  void SetUp() override {
    if (GetParam() != BackendChoice::kReference) TWINFUSE_NEED_GPU();
  }
  static Context context() { return Context({.backend = GetParam(), .tune = false}); }
};

}  // namespace twinfuse::test
