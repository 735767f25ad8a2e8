// The three convolutions, and kProducts. One output element is a sum of `term_count` products.
#pragma once

#include "compat/definition/stages.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE Port convolution_output(const Op& op) {
  if (op.kind == OpKind::kConvForward) return Port::kY;
  if (op.kind == OpKind::kProducts) return Port::kProducts;
  return op.kind == OpKind::kWeightGrad ? Port::kDw : Port::kDx;
}

struct Index4 {
  std::int64_t at[4] = {};
};

TWINFUSE_PORTABLE Index4 convolution_extents(const Op& op) {
  const Geometry& g = op.shape;
  if (op.kind == OpKind::kConvForward) return {{g.n, g.p(), g.q(), g.k}};
  if (op.kind == OpKind::kDataGrad) return {{g.n, g.h, g.w, g.c}};
  return {{g.k, g.r, g.s, g.c / g.groups}};
}

// Whether each term comes from another pixel.
TWINFUSE_PORTABLE bool sums_over_rows(const Op& op) {
  return op.kind == OpKind::kWeightGrad || op.kind == OpKind::kProducts;
}

TWINFUSE_PORTABLE std::int64_t term_count(const Op& op) {
  const Geometry& g = op.shape;
  if (sums_over_rows(op)) return g.output_rows();
  return (op.kind == OpKind::kConvForward ? g.c : g.k) / g.groups * g.r * g.s +
         (op.epilogue.corrected ? g.c : 0) + (op.epilogue.spread > 0 ? 1 : 0);
}

// The terms of one output element. Tensors have fewer than 2^31 elements, so terms count in 32 bits.
class ConvolutionTerms {
 public:
  TWINFUSE_PORTABLE ConvolutionTerms(const Problem& problem, std::int64_t element)
      : problem_(problem),
        g_(problem.op.shape),
        p_(static_cast<int>(g_.p())),
        q_(static_cast<int>(g_.q())),
        group_c_(static_cast<int>(g_.c / g_.groups)),
        group_k_(static_cast<int>(g_.k / g_.groups)) {
    const Index4 extents = convolution_extents(problem.op);
    for (int axis = 3; axis >= 0; --axis) {
      at_[axis] = static_cast<int>(element % extents.at[axis]);
      element /= extents.at[axis];
    }
  }

  TWINFUSE_PORTABLE double operator()(int t) const {
    if (problem_.op.kind == OpKind::kConvForward) return forward(t);
    if (problem_.op.kind != OpKind::kDataGrad) return weight_gradient(t);
    if (problem_.op.epilogue.spread > 0 && t == group_k_ * g_.r * g_.s) return spread_addend();
    return problem_.op.epilogue.corrected && t >= group_k_ ? correction(t - group_k_) : data_gradient(t);
  }

 private:
  // The input under filter tap (r, s) at output pixel (p, q), or -1 in the padding.
  TWINFUSE_PORTABLE std::int64_t under(int n, int p, int q, int r, int s, int c) const {
    const int h = p * g_.stride_h - g_.pad_top + r * g_.dilation_h;
    const int w = q * g_.stride_w - g_.pad_left + s * g_.dilation_w;
    return h < 0 || h >= g_.h || w < 0 || w >= g_.w ? -1 : ((n * g_.h + h) * g_.w + w) * g_.c + c;
  }

  TWINFUSE_PORTABLE double forward(int t) const {
    const int k = at_[3], tap = t / group_c_, c = k / group_k_ * group_c_ + t % group_c_;
    const std::int64_t i = under(at_[0], at_[1], at_[2], tap / g_.s, tap % g_.s, c);
    if (i < 0) return 0;
    return after_prologue(problem_, i, c) * problem_.input(Port::kW, k * g_.r * g_.s * group_c_ + t);
  }

  TWINFUSE_PORTABLE double weight_gradient(int t) const {
    const int k = at_[0], c = k / group_k_ * group_c_ + at_[3];
    const std::int64_t i = under(t / q_ / p_, t / q_ % p_, t % q_, at_[1], at_[2], c);
    const Port dy = problem_.op.gram ? Port::kX : Port::kDy;
    return i < 0 ? 0
                 : after_prologue(problem_, i, c) * problem_.input(dy, t * g_.k + k) *
                       image_factor(problem_, t / q_ / p_);
  }

  TWINFUSE_PORTABLE double correction(int j) const {
    return problem_.input(Port::kZ, ((at_[0] * g_.h + at_[1]) * g_.w + at_[2]) * g_.c + j) *
           problem_.input(Port::kCorrection, at_[3] * g_.c + j) * problem_.input(Port::kScale, at_[3]);
  }

  TWINFUSE_PORTABLE double spread_addend() const {
    const int step = problem_.op.epilogue.spread;
    if (at_[1] % step != 0 || at_[2] % step != 0) return 0;
    const int height = static_cast<int>(g_.h - 1) / step + 1, width = static_cast<int>(g_.w - 1) / step + 1;
    return problem_.input(Port::kZ,
                          ((at_[0] * height + at_[1] / step) * width + at_[2] / step) * g_.c + at_[3]);
  }

  TWINFUSE_PORTABLE double data_gradient(int t) const {
    const int tap = t / group_k_, k = at_[3] / group_c_ * group_k_ + t % group_k_;
    const int down = at_[1] + g_.pad_top - tap / g_.s * g_.dilation_h;
    const int across = at_[2] + g_.pad_left - tap % g_.s * g_.dilation_w;
    const int p = down / g_.stride_h, q = across / g_.stride_w;
    if (down < 0 || across < 0 || p * g_.stride_h != down || q * g_.stride_w != across) return 0;
    if (p >= p_ || q >= q_) return 0;
    return problem_.input(Port::kDy, ((at_[0] * p_ + p) * q_ + q) * g_.k + k) *
           image_factor(problem_, at_[0]) *
           problem_.input(Port::kW, (k * g_.r * g_.s + tap) * group_c_ + at_[3] % group_c_);
  }

  const Problem& problem_;
  const Geometry& g_;
  int p_, q_, group_c_, group_k_;
  int at_[4] = {};
};

TWINFUSE_PORTABLE Expected after_epilogue(const auto& channel, const Element& at, Expected plain) {
  const Op& op = channel.op;
  const bool scaled = op.epilogue.affine == Affine::kScaleBias;
  const double outer = channel.factor(at.row), factor = outer * (scaled ? channel.scale : op.epilogue.alpha);
  const double bias = outer * (scaled ? channel.bias : channel.beta);
  const double z = channel.z_scale * at.z, value = factor * plain.value + z + bias + channel.z_bias;
  return activated(channel, Port::kY,
                   {value, fabs(factor) * plain.tolerance +
                               channel.problem.storage(fabs(bias) + fabs(z) + fabs(channel.z_bias))});
}

// Rounded inputs move a sum by about unit * size, where `size` is the root of its terms' summed squares.
// Adding in f32 moves it more the more terms there are.
struct SumRounding {
  SumRounding() = default;
  TWINFUSE_PORTABLE SumRounding(const Problem& problem, double terms_size) : size(terms_size) {
    const double root_terms = sqrt(static_cast<double>(term_count(problem.op)));
    const double adding = problem.math_unit() * (2 + root_terms / 2);
    // Products of 16-bit values are exact, and kProducts does not round their sum to 16 bits.
    const bool wide = problem.op.kind == OpKind::kProducts;
    unit = wide ? adding : fmax(problem.unit(), adding);
    lost = smallest(wide ? DType::kF32 : problem.op.dtype);
    // Where terms of one sign come together, as after an average pool, the partial sums dwarf both the sum
    // and `size`. They are at most the terms' summed magnitudes, and so at most sqrt(terms) * size.
    least = 16 * problem.math_unit() * root_terms * size;
  }

  double size = 0, unit = 0, lost = 0, least = 0, one_way = 0;
};

// What roundings that all go one way add to that. They follow the partial sums, which where images differ can
// be far larger than the total.
TWINFUSE_PORTABLE double one_way_rounding(const Problem& problem, const ChannelSums& terms) {
  const double partial = relu(terms.slots[ChannelSums::kFirstSize]);
  const Op& op = problem.op;
  const bool multiplies = op.kind == OpKind::kDataGrad && op.prologue.factor != Factor::kNone;
  const bool rounds_inputs = !problem.noisy && (op.tf32 || op.prologue.affine || multiplies);
  return drift(problem, term_count(problem.op)) * (fabs(terms.slots[ChannelSums::kFirst]) + partial) +
         (rounds_inputs ? 4 * problem.unit() * partial : 0);
}

// What a data gradient adds to its sum.
TWINFUSE_PORTABLE double addend_of(const Channel& channel, const Element& at) {
  return channel.op.kind == OpKind::kConvForward ? 0 : channel.op.epilogue.corrected ? channel.bias : at.old;
}

// `sum` is that of the element's terms.
TWINFUSE_PORTABLE Expected before_gate(const auto& channel, const Element& at, double sum,
                                       const SumRounding& rounding) {
  const double old = addend_of(channel, at);
  Expected result{sum + old, 4 * (rounding.unit * (fabs(sum) + fabs(old) + rounding.size) + rounding.lost)};
  if (result.tolerance < rounding.least) result.tolerance = rounding.least;
  result.tolerance += rounding.one_way;
  const bool changed = channel.op.kind == OpKind::kConvForward && channel.op.epilogue.changes_values();
  return changed ? after_epilogue(channel, at, result) : result;
}

TWINFUSE_PORTABLE Expected convolution_result(const auto& channel, const Element& at, double sum,
                                              const SumRounding& rounding) {
  Expected result = before_gate(channel, at, sum, rounding);
  if (channel.op.kind != OpKind::kDataGrad) return result;
  if (channel.general) {
    result = times_derivative(channel, at, result);
    return {result.value, result.tolerance + channel.problem.storage(result.value)};
  }
  const Decision gate = channel.gate(at);
  if (gate.doubtful) result.tolerance += 4 * (fabs(sum) + fabs(addend_of(channel, at)) + 8 * rounding.size);
  if (!gate.passes) result.value = 0;
  return result;
}

}  // namespace twinfuse::core
