// The loops that an Inspector runs, each as the body for one element.
#pragma once

#include "core/definition/convolution.hpp"
#include "core/definition/expected.hpp"
#include "core/definition/tally.hpp"

namespace twinfuse::core {

enum class Against {
  kDefinition,
  kNonFinite,  // Only this: where the definition gives a NaN or Inf, so must the run.
  kOtherRun,   // With twice the tolerance, since both runs round.
  kSameBits,   // The other run, exactly.
  kItself,     // Fails on a NaN or Inf, which is what an unwritten element holds. Also measures the tensor.
};

// Visits the elements of one port.
struct Scan {
  Problem problem = {};
  Port port = Port::kY;
  std::int64_t count = 0;
  Against against = Against::kDefinition;
  double term_size = 0;  // For two runs of a convolution: the typical `size` of convolution_result.
  std::int64_t most =
      0;  // If not zero, a larger tensor is visited only at its two ends and at scattered places.

  TWINFUSE_PORTABLE std::int64_t visits() const { return most > 0 && most < count ? most : count; }

  TWINFUSE_PORTABLE std::int64_t element(std::int64_t visit) const {
    if (visits() == count || visit < most / 4) return visit;
    if (visit < most / 2) return count - most / 2 + visit;
    return static_cast<std::int64_t>(mix(static_cast<std::uint64_t>(visit)) >> 1) % count;
  }

  TWINFUSE_PORTABLE void judge(std::int64_t i, Expected wanted, Tally& tally) const {
    if (against == Against::kNonFinite && is_finite(wanted.value)) return;
    tally.add(i, observed(problem, problem.out, port, i), wanted, port_dtype(problem.op, port));
  }

  TWINFUSE_PORTABLE void visit(std::int64_t number, Tally& tally) const {
    const std::int64_t i = element(number);
    Expected wanted;
    if (against == Against::kItself) {
      const bool activated = port == Port::kX && problem.op.prologue;
      const double value = activated ? after_prologue(problem, i, i % problem.op.shape.c)
                                     : load(problem.out[port], port_dtype(problem.op, port), i);
      tally.add(i, value, {is_finite(value) ? value : 0}, DType::kF64);
      return;
    }
    const bool paired = against == Against::kOtherRun || against == Against::kSameBits;
    const double other = paired ? observed(problem, problem.other, port, i) : 0;
    if (against != Against::kSameBits) {
      const bool summed = problem.op.is_convolution() && port == convolution_output(problem.op);
      wanted = summed ? convolution_result(problem, i, other, term_size) : expected(problem, port, i);
    }
    // A convolution's mask follows its y, which two runs may round to different sides of zero.
    if (against == Against::kOtherRun && port == Port::kMask && problem.op.is_convolution() &&
        (observed(problem, problem.other, Port::kY, i) <= 0) != (wanted.value == 0)) {
      wanted.tolerance = 4;
    }
    judge(i, paired ? Expected{other, 2 * wanted.tolerance} : wanted, tally);
  }
};

// Visits some elements of a convolution's output, which is too costly to define in full.
struct Sampling {
  Scan scan = {};
  std::int64_t samples = 0;
  std::int64_t focus = 0;  // An element that must be among them.

  // Favours the first and last position of each axis, where padding and partial tiles go wrong.
  TWINFUSE_PORTABLE std::int64_t element(std::int64_t sample) const {
    if (samples >= scan.count) return sample;
    if (sample < 3) return sample == 0 ? focus : (sample - 1) * (scan.count - 1);
    const Index4 extents = convolution_extents(scan.problem.op);
    std::int64_t index = 0;
    for (int axis = 0; axis < 4; ++axis) {
      const std::uint64_t bits = mix(static_cast<std::uint64_t>(sample * 4 + axis));
      const std::int64_t extent = extents.at[axis], anywhere = static_cast<std::int64_t>(bits >> 8) % extent;
      const std::uint64_t pick = bits % (axis == 1 || axis == 2 ? 4 : 8);
      index = index * extent + (pick > 1 ? anywhere : static_cast<std::int64_t>(pick) * (extent - 1));
    }
    return index;
  }

  TWINFUSE_PORTABLE void finish(std::int64_t i, double sum, double squares, Tally& tally) const {
    scan.judge(i, convolution_result(scan.problem, i, sum, sqrt(squares)), tally);
  }
};

// The planted fault: takes the unbiasing back out of a running variance that kFinalize or kNorm just updated.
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

}  // namespace twinfuse::core
