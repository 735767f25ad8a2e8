// A call that the shim turns down: cuDNN's status for it, and a sentence for the log.
#pragma once

#include <cudnn.h>

#include <stdexcept>

#include "base/text.hpp"

namespace twinfuse::shim {

struct Refusal : std::runtime_error {
  Refusal(cudnnStatus_t code, const std::string& sentence) : std::runtime_error(sentence), status(code) {}
  cudnnStatus_t status;
};

template <class... Parts>
[[noreturn]] void bad_param(const Parts&... sentence) {
  throw Refusal(CUDNN_STATUS_BAD_PARAM, core::text(sentence...));
}

template <class... Parts>
[[noreturn]] void not_supported(const Parts&... sentence) {
  throw Refusal(CUDNN_STATUS_NOT_SUPPORTED, core::text(sentence...));
}

}  // namespace twinfuse::shim
