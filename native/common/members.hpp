// The members of a group, as a kernel takes them.
#pragma once

#include "native/kernels.hpp"

namespace twinfuse::native {

// An op that is attached in front: a kernel loads its input, and changes that on chip. All null if there is
// no such op.
struct Producer {
  void* input = nullptr;   // A kBnApply's dy, or a tail's x.
  void* x = nullptr;       // A kBnApply's.
  void* result = nullptr;  // Null if it is not wanted.
  float* pivot = nullptr;  // Likewise.
  // A kBnApply's three coefficients, or a tail's scale, bias and beta.
  const float* constants[3] = {};
  const void *factor = nullptr, *pooled = nullptr;  // An excited kBnApply's.
  int channels = 0;

  TWINFUSE_PORTABLE bool exists() const { return input != nullptr; }
  void* input_or(void* plain) const { return exists() ? input : plain; }
};

class Members {
 public:
  explicit Members(const core::Op& op)
      : first_(core::member(op, core::Role::kFirst).value()),
        last_(core::member(op, core::Role::kSecond).value_or(first_)),
        bn_apply_(core::member(op, core::Role::kBnApply)),
        tail_(core::member(op, core::Role::kTail)) {}

  // Of a pair. They are the same for any other op. Only their Launches have their slices.
  core::Op first() const { return dense(first_.op); }
  core::Op last() const { return dense(last_.op); }
  Launch first(const Launch& whole) const { return whole.of(first_); }
  Launch last(const Launch& whole) const { return whole.of(last_); }

  Producer bn_apply(const Launch& whole) const {
    using enum core::Port;
    if (!bn_apply_) return {};
    const core::Args args = bn_apply_->pick(whole.args);
    return {.input = args[kDy],
            .x = args[kX],
            .result = args[kDx],
            .constants = {args.as<float>(kCoefDy), args.as<float>(kCoefX), args.as<float>(kCoefBias)},
            .factor = args[kFactor],
            .pooled = args[kZ],
            .channels = static_cast<int>(bn_apply_->op.shape.c)};
  }

  Producer tail(const Launch& whole) const {
    using enum core::Port;
    if (!tail_) return {};
    const core::Args args = tail_->pick(whole.args);
    return {.input = args[kX],
            .result = args[kY],
            .pivot = args.as<float>(kPivot),
            .constants = {args.as<float>(kScale), args.as<float>(kBias), args.as<float>(kBeta)},
            .channels = static_cast<int>(tail_->op.shape.c)};
  }

 private:
  static core::Op dense(core::Op op) {
    op.slices = {};
    return op;
  }

  core::Member first_, last_;
  std::optional<core::Member> bn_apply_, tail_;
};

}  // namespace twinfuse::native
