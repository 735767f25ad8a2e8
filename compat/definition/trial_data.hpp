// Inputs for admission. They hold what has tripped fused kernels: shifted channels, exact zeros, channels
// whose scale and bias are zero, and long sums that swing; or flat areas; or NaN and Inf.
#pragma once

#include "compat/definition/problem.hpp"
#include "ops/group.hpp"

namespace twinfuse::core {

enum class TrialKind {
  kNoise,
  kNonFinite,  // The same, but for a few elements at the ends.
  kFlat,       // Constant, nearly constant and flat channels, and gradients with a large mean.
};

// Fills one input port.
struct TrialData {
  Op op = {};
  Port port = Port::kX;
  void* data = nullptr;
  std::int64_t elements = 0;
  TrialKind kind = TrialKind::kNoise;
  bool ends_only =
      false;  // The port has its noise already, so only the places for a NaN or Inf need writing.
  double gain = 1;

  // For a port of any op, a group too. Where a kBnApply makes a weight gradient's dy, that is made small
  // enough for its sums to fit f16, and has no mean that would hide their errors.
  static TrialData of(const Op& whole, const PortInfo& info, void* data, TrialKind kind = TrialKind::kNoise,
                      bool ends_only = false) {
    const auto [op, port] = origin_of(whole, info.port);
    TrialData task{op, port, data, element_count(info.shape), kind, ends_only};
    const bool has_dw = whole.kind == OpKind::kWeightGrad || whole.companion.kind == OpKind::kWeightGrad;
    if (whole.attached.bn_apply != Made::kNo && has_dw)
      task.gain = fmin(0.5, 512 / static_cast<double>(whole.shape.output_rows()));
    return task;
  }

  TWINFUSE_PORTABLE std::int64_t count() const {
    return ends_only && last_pixel() < elements ? last_pixel() + 1 : elements;
  }

  TWINFUSE_PORTABLE void apply(std::int64_t item) const {
    const std::int64_t i = ends_only && item > 0 ? elements - item : item;
    const Slice* const slice = slice_at(op.slices, port);
    const bool of_result = (port == Port::kY || port == Port::kDy || port == Port::kZ) && op.is_convolution();
    store(data, port_dtype(op, port),
          slice == nullptr ? i : slice->place(i, of_result ? op.shape.k : op.shape.c),
          kind == TrialKind::kNoise  ? value(i)
          : kind == TrialKind::kFlat ? flat(i)
                                     : spoiled(i));
  }

 private:
  TWINFUSE_PORTABLE std::int64_t last_pixel() const { return op.is_convolution() ? op.shape.k : op.shape.c; }

  TWINFUSE_PORTABLE static std::uint64_t bits(Port of, std::int64_t i) {
    constexpr auto kNamedPorts = static_cast<std::uint64_t>(Port::kSpare1);
    return mix(static_cast<std::uint64_t>(i) * kNamedPorts + static_cast<std::uint64_t>(of));
  }

  TWINFUSE_PORTABLE double shift(std::int64_t c) const {
    const bool centred_f32 = !is_16_bit(op.dtype) && (op.kind == OpKind::kStats || op.kind == OpKind::kNorm);
    if (centred_f32 && c % 8 == 5) return 1000;
    return c % 4 == 1 ? 3 : 0;
  }

  TWINFUSE_PORTABLE double channel_mean(std::int64_t c) const {
    return shift(c) + 0.1 * bell(bits(Port::kMean, c));
  }

  // x^T x of channels with unit variance and the means that kSums has.
  TWINFUSE_PORTABLE double gram_product(std::int64_t row, std::int64_t column, double noise) const {
    const double covariance = row == column ? 1 : 0.02 * noise;
    return static_cast<double>(op.shape.rows()) * (covariance + channel_mean(row) * channel_mean(column));
  }

  TWINFUSE_PORTABLE double channel_value(Port of, std::int64_t c) const {
    const std::uint64_t random = bits(of, c);
    // Never the last channel: losing that one is how kernels go wrong on odd counts, and a zero would hide
    // it.
    const bool dead = c + 1 < elements && c % 8 == (elements > 3 ? 2 : 0);
    const double mean = channel_mean(c), positive = 0.5 + uniform(random);
    const auto rows = static_cast<double>(op.shape.rows());
    switch (of) {
      case Port::kMean:
      case Port::kRunningMean:
        return mean;
      case Port::kInvStd:
      case Port::kRunningVar:
        return positive;
      case Port::kMoment1:
        return op.moments() == Moments::kRaw ? rows * mean : mean;
      case Port::kSums:
        return rows * mean;
      case Port::kMoment2:
        return rows * (positive + (op.moments() == Moments::kRaw ? mean * mean : 0));
      case Port::kBias:
      case Port::kZBias:
      case Port::kBeta:
        return dead ? 0 : 0.5 * bell(random) + (op.epilogue.pivoted && c % 4 == 3 ? 4 : 0);
      default:
        return dead ? 0 : (c % 8 == 7 ? -positive : positive);
    }
  }

  // The mean of element i of a weight gradient's dy: it changes sign between 2 to 128 runs of rows. Partial
  // sums then outgrow the total, as they do where images differ, and a plan that rounds them to 16 bits
  // shows.
  TWINFUSE_PORTABLE double swing(std::int64_t i) const {
    if (!is_16_bit(op.dtype)) return 0;
    // A channel of a narrow group meets few of x, so those that meet a shifted one get each count in turn.
    const std::int64_t k = i % op.shape.k, turn = op.shape.groups > 1 ? k + k / 4 : k;
    const std::int64_t rows = op.shape.output_rows(), runs = 2 << 2 * (turn % 4);
    const double height = fmin(1.0, 8 * sqrt(static_cast<double>(runs) / static_cast<double>(rows)));
    const auto sign = [&](std::int64_t count) { return i / op.shape.k * count / rows % 2 == 0 ? 1 : -1; };
    // There a plan may round each image's sum, which shows only in long runs of full height.
    const bool steep = op.shape.groups > 1 && shift(k) != 0 && rows >= 1 << 16;
    return sign(runs) * height + (steep ? sign(256) : 0);
  }

  // Whether the port is the very input of an activation other than a ReLU.
  TWINFUSE_PORTABLE bool is_activated() const {
    const Port input = op.kind == OpKind::kActivationMask ? Port::kY
                       : op.kind == OpKind::kCopy         ? Port::kX
                                                          : Port::kU;
    return port == input && !op.activation().is_relu_or_none();
  }

  // Wide enough for every piece of the activation, and now and then right on a kink.
  TWINFUSE_PORTABLE double activation_input(std::uint64_t random) const {
    const Kinks kinks = op.activation().kinks();
    return random % 8 > 0 ? 4 * bell(random) : random % 16 == 0 ? kinks.low : kinks.high;
  }

  TWINFUSE_PORTABLE double value(std::int64_t i) const {
    if (port == Port::kCoefBias && gain != 1) {
      const double rest = fmin(1.0, 8 / sqrt(static_cast<double>(op.shape.rows()))) * channel_value(port, i);
      return gain * (rest - shift(i) * channel_value(Port::kCoefX, i));
    }
    if (is_per_channel(port))
      return channel_value(port, i) * (port == Port::kCoefDy || port == Port::kCoefX ? gain : 1);
    if (is_activated()) return activation_input(bits(port, i));
    const Geometry& g = op.shape;
    const std::uint64_t random = bits(port, i);
    const double noise = bell(random);
    // Large enough to show in each pixel's share, and small enough for f16.
    if (port == Port::kZ && op.prologue.excited) return noise * fmin(static_cast<double>(g.h * g.w), 4096.0);
    switch (port) {
      case Port::kX: {
        const double offset = shift(static_cast<std::uint32_t>(i) % static_cast<std::uint32_t>(g.c));
        return offset == 0 && random % 8 == 0 ? 0 : offset + noise;
      }
      case Port::kZ:
      case Port::kY:
        return relu(noise);
      case Port::kW:
      case Port::kScaledW:
      case Port::kWCov:
        return noise / sqrt(static_cast<double>(elements) / static_cast<double>(g.k));
      case Port::kCorrection:
        return noise / sqrt(static_cast<double>(g.c));
      case Port::kProducts:
        return op.kind == OpKind::kGramMoments ? gram_product(i / g.c, i % g.c, noise) : 4 * noise;
      case Port::kDy:
        // Small enough for a weight gradient to fit f16; tied to x so that a BN gradient's corrections
        // matter.
        if (op.kind == OpKind::kWeightGrad)
          return (noise + swing(i)) * fmin(1.0, 32 / sqrt(static_cast<double>(g.output_rows())));
        return op.is_convolution() || gain != 1 ? noise : noise + 0.5 + 0.5 * bell(bits(Port::kX, i));
      case Port::kDx:
        return gain * noise;
      case Port::kFactor:
        return i % 4 == 1 ? 0 : (i % 8 == 6 ? -1 : 1) * (0.5 + uniform(random));
      case Port::kMask:
        return static_cast<double>(random % 256);
      case Port::kArgmax:
        return static_cast<double>(random % static_cast<std::uint64_t>(g.r * g.s));
      default:
        return noise;
    }
  }

  TWINFUSE_PORTABLE static double level(Port of, std::int64_t c) {
    return (c % 3 == 2 ? -2 : 2) * (0.5 + uniform(bits(of, c)));
  }

  // A channel is at its level everywhere, but for a patch in the first rows, or for its last bit. A
  // convolution mixes its channels, so there none has the last bit vary.
  TWINFUSE_PORTABLE double flat_activation(std::int64_t i, std::int64_t channels) const {
    const std::int64_t row = i / channels, c = i % channels;
    const double noise = bell(bits(port, i));
    if (c % 4 == 1 && row < 16 && row % 2 == 0) return level(port, c) + noise;
    const bool mixed = port == Port::kX ? op.kind == OpKind::kConvForward : op.kind == OpKind::kDataGrad;
    return level(port, c) * (c % 4 >= 2 && !mixed ? 1 + 2 * unit_roundoff(op.dtype) * noise : 1);
  }

  TWINFUSE_PORTABLE double flat(std::int64_t i) const {
    const Geometry& g = op.shape;
    switch (port) {
      case Port::kX:
        return flat_activation(i, g.c);
      case Port::kDx:
        return gain * flat_activation(i, g.c);
      case Port::kDy: {
        if (op.kind == OpKind::kDataGrad) return flat_activation(i, g.k);
        const std::int64_t channels = op.is_convolution() ? g.k : g.c;
        const bool varies = i % channels % 8 >= 4;
        const double dy = flat_activation(i, channels) + (varies ? 0.125 * bell(bits(port, i)) : 0);
        if (op.kind != OpKind::kWeightGrad) return dy;
        // Two halves that cancel give the largest partial sums that any data can, beside the size of the
        // terms.
        const bool negative = i % channels % 2 == 0 && 2 * (i / channels) >= g.output_rows();
        return (negative ? -dy : dy) * fmin(1.0, 1024 / static_cast<double>(g.output_rows()));
      }
      case Port::kMean:
      case Port::kMoment1:
        return round_to(op.dtype, level(Port::kX, i)) + (i % 4 == 0 ? 0 : 1e-3 * bell(bits(port, i)));
      case Port::kInvStd:
        return 30 * channel_value(port, i);
      case Port::kMoment2:
        return i % 4 == 0 ? 0 : 1e-3 * channel_value(port, i);
      default:
        return value(i);
    }
  }

  // A NaN in the first element going forward; an Inf in every third channel of the last pixel going back.
  TWINFUSE_PORTABLE double spoiled(std::int64_t i) const {
    const bool gated = op.gate() == Gate::kRecompute || op.epilogue.bn_sums || op.kind == OpKind::kTailGrad ||
                       op.kind == OpKind::kBnSums || op.kind == OpKind::kLayerNormGrad;
    const bool forward = (port == Port::kX && !gated) || port == Port::kMoment1 || port == Port::kMoment2 ||
                         port == Port::kProducts || port == Port::kDGamma;
    if (forward && i == 0) return bits_as<float>(0x7fc00000U);
    const std::int64_t from_end = elements - 1 - i;
    if (port == Port::kDy && from_end < last_pixel() && from_end % 3 == 0) return bits_as<float>(0x7f800000U);
    return value(i);
  }
};

}  // namespace twinfuse::core
