// compat/definition/ states each op element by element in f64, with the error that rounding allows there.
// The host and the GPU run the same code, so large tensors are judged where they lie.
#pragma once

#include "compat/definition/raw.hpp"
#include "ops/ports.hpp"

namespace twinfuse::core {

// A tolerance is at least four times the rounding that it allows for; Tally::share relies on that margin.
struct Expected {
  double value = 0;
  double tolerance = 0;
};

// f64 sums over the rows of one channel.
struct ChannelSums {
  enum Slot {
    kFirst,         // Statistics: x - x[0].    Gradients: g.         A sample: its terms.
    kSecond,        // Statistics: its square.  Gradients: g * xhat.  A sample: their squares.
    kFirstSquares,  // The rest size the gradient sums' tolerances.
    kSecondSquares,
    kFirstSize,  // A sample: how far the sums of its stretches of rows exceed what noise would give.
    kSecondSize,
    kFirstDoubt,  // Terms whose ReLU input is within rounding of zero, which may fall either way.
    kSecondDoubt,
    kSlots,
  };
  double slots[kSlots] = {};
};

// Of the arithmetic inside a kernel. For f64 it leaves room for the definition's own.
TWINFUSE_PORTABLE double math_roundoff(const Op& op) { return op.dtype == DType::kF64 ? 1e-14 : 0x1p-24; }

// One run of an op, to be judged.
struct Problem {
  Op op = {};
  Args in = {};  // With the old values of the ports that it updates.
  Args out = {};
  Args other = {};  // The outputs of a second run on the same inputs, if there was one.
  const ChannelSums* sums = nullptr;
  const ChannelSums* row_sums = nullptr;  // A layer norm's, one for each row.
  bool exact = true;                      // See Candidate::exact.
  bool noisy = false;  // The inputs are known to be noise, whose roundings do not all go one way.

  TWINFUSE_PORTABLE double read(const Args& args, Port port, std::int64_t i) const {
    const DType dtype = port_dtype(op, port);
    return widen(load_raw(args[port], dtype, static_cast<std::uint32_t>(i)), dtype);
  }
  TWINFUSE_PORTABLE double input(Port port, std::int64_t i) const { return read(in, port, i); }
  TWINFUSE_PORTABLE double output(Port port, std::int64_t i) const { return read(out, port, i); }
  TWINFUSE_PORTABLE double math_unit() const { return math_roundoff(op); }
  // The roundoff of an activation, or of a convolution's inputs. TF32 may truncate them.
  TWINFUSE_PORTABLE double unit() const {
    return op.tf32 ? 0x1p-10 : fmax(unit_roundoff(op.dtype), math_unit());
  }
  // What storing `value` as an activation may lose.
  TWINFUSE_PORTABLE double storage(double value) const {
    return 4 * (unit() * fabs(value) + smallest(op.dtype));
  }
};

TWINFUSE_OUTLINED Activated<double> activate_exactly(Activation function, double leak, double u,
                                                     bool inside) {
  return activate(function, leak, u, inside);
}

// Element i of x after the prologue, if the op has one.
TWINFUSE_PORTABLE double after_prologue(const Problem& problem, std::int64_t i, std::int64_t channel) {
  const double x = problem.input(Port::kX, i);
  if (!problem.op.prologue.affine) return x;
  const double u = x * problem.input(Port::kScale, channel) + problem.input(Port::kBias, channel);
  const Activation function = problem.op.prologue.activation.function;
  return rounded(problem.op.dtype,
                 function == Activation::kRelu
                     ? relu(u)
                     : activate_exactly(function, problem.op.prologue.activation.leak, u, true).value);
}

// What the prologue of a convolution's gradient multiplies that image's dy by.
TWINFUSE_PORTABLE double image_factor(const Problem& problem, std::int64_t image) {
  return problem.op.prologue.factor == Factor::kNone ? 1 : problem.input(Port::kFactor, image);
}

// The [rows, channels] that an op's per-channel results are taken over, and that its mask covers.
TWINFUSE_PORTABLE std::int64_t summed_rows(const Op& op) {
  return op.kind == OpKind::kConvForward ? op.shape.output_rows() : op.shape.rows();
}

TWINFUSE_PORTABLE std::int64_t summed_channels(const Op& op) {
  return op.is_convolution() && op.kind != OpKind::kDataGrad ? op.shape.k : op.shape.c;
}

// How many terms of a sum over rows one f32 accumulator may take in turn. Equal terms round the same way, so
// its error grows with that number, and not with its root. cuDNN's convolutions add every tile's sum into
// one.
TWINFUSE_PORTABLE double chain_length(const Problem& problem) {
  if (problem.noisy) return 0;
  const auto rows = static_cast<double>(summed_rows(problem.op));
  const bool own_kernel = problem.exact && problem.op.moments() != Moments::kRaw;
  return own_kernel ? rows * static_cast<double>(summed_channels(problem.op)) * 0x1p-19 : rows / 128;
}

// Tensor cores cut off, rather than round, what they add to an accumulator. This much of a sum can be lost
// that way, or by equal terms in f32. A long sum is split, the more finely where its result stays in f32.
TWINFUSE_PORTABLE double drift(const Problem& problem, std::int64_t terms) {
  const double longest = problem.op.kind == OpKind::kProducts ? 0x1p12 : 0x1p15;
  return problem.noisy ? 0 : 1.25 * problem.math_unit() * fmin(static_cast<double>(terms), longest);
}

// A ReLU's decision at one element.
struct Decision {
  bool passes = true;
  bool doubtful = false;
};

// `size` adds up the magnitudes of the input's terms. If all are zero, the input is zero beyond doubt.
TWINFUSE_PORTABLE Decision decide(double input, double size, double unit, const Op& op) {
  return {!(op.epilogue.activation.passes_zero ? input < 0 : input <= 0),
          size != 0 && !(fabs(input) > 8 * unit * size + 4 * smallest(op.dtype))};
}

// Whether the input of any activation is Kinks::inside.
TWINFUSE_PORTABLE Decision decide(const Kinks& kinks, double input, double size, const Op& op) {
  return {kinks.inside(input),
          kinks.count > 0 && decide(kinks.distance(input), size, math_roundoff(op), op).doubtful};
}

// A ReLU's Gate::kRecompute, where `scale` is gamma * invstd.
TWINFUSE_PORTABLE Decision recomputed(double x, double mean, double scale, double beta, const Op& op) {
  return decide((x - mean) * scale + beta, (fabs(x) + fabs(mean)) * fabs(scale) + fabs(beta),
                math_roundoff(op), op);
}

}  // namespace twinfuse::core
