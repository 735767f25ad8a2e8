#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "twinfuse/error.hpp"

namespace train {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Bad input, which gives exit status 2.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw twinfuse::Error(twinfuse::ErrorCode::kInvalidArgument, text(parts...));
}

// A failed run, which gives exit status 1.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(text(parts...));
}

}  // namespace train
