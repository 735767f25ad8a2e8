// Lets a test skip where there is no GPU. TWINFUSE_REQUIRE_GPU=1 turns the skip into a failure.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "twinfuse/context.hpp"

namespace twinfuse::test {

// Empty if there is a GPU with cuDNN.
inline const std::string& no_gpu_reason() {
  static const std::string kReason = [] {
    const Context context({.cache_directory = ""});
    return context.on_gpu() ? std::string() : context.device_description();
  }();
  return kReason;
}

inline bool gpu_required() {
  const char* value = std::getenv("TWINFUSE_REQUIRE_GPU");
  return value != nullptr && std::string(value) == "1";
}

}  // namespace twinfuse::test

#define TWINFUSE_NEED_GPU()                                                               \
  do {                                                                                    \
    const std::string& reason = ::twinfuse::test::no_gpu_reason();                        \
    if (reason.empty()) break;                                                            \
    if (::twinfuse::test::gpu_required()) FAIL() << "A GPU is required. Got: " << reason; \
    GTEST_SKIP() << "Needs a GPU. Got: " << reason;                                       \
  } while (false)
