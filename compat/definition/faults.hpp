// The planted faults that change a value, applied to the outputs that an op has just written.
#pragma once

#include "compat/definition/problem.hpp"

namespace twinfuse::core {

// Takes the unbiasing back out of a running variance that kFinalize or kNorm updated.
struct BiasVariance {
  Op op = {};
  Args args = {};

  TWINFUSE_PORTABLE std::int64_t count() const { return op.shape.c; }
  TWINFUSE_PORTABLE void apply(std::int64_t c) const {
    const DType dtype = op.stat_dtype();
    const double invstd = load(args[Port::kInvStd], dtype, c);
    const double excess = (1 / (invstd * invstd) - op.eps) / static_cast<double>(op.shape.rows() - 1);
    store(args[Port::kRunningVar], dtype, c, load(args[Port::kRunningVar], dtype, c) - op.momentum * excess);
  }
};

// Moves a batch's mean by half a rounding, as summing a flat tensor before it is rounded does.
struct UnroundMean {
  Op op = {};
  Args args = {};

  TWINFUSE_PORTABLE std::int64_t count() const { return summed_channels(op); }
  TWINFUSE_PORTABLE void apply(std::int64_t c) const {
    void* const mean = args[op.kind == OpKind::kNorm ? Port::kMean : Port::kMoment1];
    store(mean, op.stat_dtype(), c, load(mean, op.stat_dtype(), c) * (1 + unit_roundoff(op.dtype) / 2));
  }
};

}  // namespace twinfuse::core
