// Backends list the options and stages that they know. One that is added to Op is refused until a list names
// it.
#pragma once

#include <optional>

#include "ops/op.hpp"

namespace twinfuse::core {

template <class Value>
void copy_option(Op& to, const Op& from, Value Op::*option) {
  to.*option = from.*option;
}

template <class Value>
void copy_option(Op& to, const Op& from, Value Prologue::*option) {
  to.prologue.*option = from.prologue.*option;
}

template <class Value>
void copy_option(Op& to, const Op& from, Value Epilogue::*option) {
  to.epilogue.*option = from.epilogue.*option;
}

// Whether all fields but these, the kind, the shape, the type and tf32 have their defaults.
template <auto... kOptions>
bool has_only(const Op& op) {
  Op known = op.bare();
  (copy_option(known, op, kOptions), ...);
  return known == op;
}

// A pooling op as both of cuDNN's APIs see it.
struct CudnnPooling {
  enum class Method { kMax, kMean, kMeanInside } method;
  Geometry window;
  bool forward;
};

// Nothing for a pooling that neither API has.
std::optional<CudnnPooling> cudnn_pooling(const Op& op);
inline constexpr const char* kCudnnPoolingRule =
    "cuDNN pools to a mean, or to a maximum without its position, with no dilation and with equal padding on "
    "both sides";

// Whether the two cuDNN backends know all of the op. Each may still refuse it, and then says why.
bool is_known_to_cudnn(const Op& op);

}  // namespace twinfuse::core
