// One channel of an op's [rows, channels] tensors. What is the same in all its rows is read once.
#pragma once

#include "compat/definition/problem.hpp"
#include "ops/mask.hpp"

namespace twinfuse::core {

// The tensors that have an element in every row. Null where the op has none.
struct Sources {
  const void* x = nullptr;
  const void* z = nullptr;
  const void* dy = nullptr;
  const void* old = nullptr;  // What the op adds to.
  const void* mask = nullptr;
};

// One element of each of them, or zero.
template <class Value>
struct Operands {
  Value x = 0, z = 0, dy = 0, old = 0;
};

struct MaskBit {
  std::uint8_t byte = 0;
  std::uint8_t shift = 0;
};

struct RawElement : Operands<Raw> {
  MaskBit mask = {};
};

struct Element : Operands<double> {
  std::uint32_t row = 0;
  bool mask_passes = true;
};

// Where the op has y in the place of x, as for a mask or statistics of y, x stands for that.
TWINFUSE_PORTABLE Sources sources_of(const Problem& problem) {
  const Op& op = problem.op;
  const Args& in = problem.in;
  switch (op.kind) {
    case OpKind::kConvForward:
      return {.x = problem.out[Port::kY], .z = in[Port::kZ]};
    case OpKind::kActivationMask:
      return {.x = in[Port::kY]};
    case OpKind::kStats:
    case OpKind::kTail:
    case OpKind::kNorm:
    case OpKind::kBias:
    case OpKind::kCopy:
      return {.x = in[Port::kX], .z = in[Port::kZ]};
    case OpKind::kAdd:
      return {.x = in[Port::kX], .old = in[Port::kY]};
    case OpKind::kDataGrad:
    case OpKind::kActivationGrad:
      return {.x = in[Port::kX],
              .dy = op.kind == OpKind::kActivationGrad ? in[Port::kDy] : nullptr,
              .old = op.epilogue.accumulate ? in[Port::kDx] : nullptr,
              .mask = in[Port::kMask]};
    case OpKind::kBnApply:
      return {.x = in[Port::kX],
              .dy = op.prologue.unpool ? nullptr : in[Port::kDy],
              .old = op.epilogue.accumulate ? in[Port::kDx] : nullptr};
    case OpKind::kTailGrad:
    case OpKind::kBnSums:
    case OpKind::kBiasGrad:
    case OpKind::kLayerNormGrad:
      return {.x = in[Port::kX], .dy = op.prologue.unpool ? nullptr : in[Port::kDy], .mask = in[Port::kMask]};
    case OpKind::kWeightGrad:
    case OpKind::kProducts:
    case OpKind::kFinalize:
    case OpKind::kFill:
    case OpKind::kFactorGrad:
    case OpKind::kPlaneSums:
    case OpKind::kExcitedSums:
    case OpKind::kMaxPool:
    case OpKind::kPoolArgmax:
    case OpKind::kMaxPoolGrad:
    case OpKind::kAvgPool:
    case OpKind::kAvgPoolGrad:
    case OpKind::kResample:
    case OpKind::kResampleGrad:
    case OpKind::kShuffle:
    case OpKind::kSyncFinalize:
    case OpKind::kSyncCoefficients:
    case OpKind::kGramMoments:
    case OpKind::kGramWeights:
    case OpKind::kGramCorrection:
    case OpKind::kLayerNorm:
      break;
  }
  return {};
}

// Tensors have fewer than 2^31 elements, so rows and elements count in 32 bits.
struct Channel {
  TWINFUSE_PORTABLE Channel(const Problem& of, std::uint32_t channel, Sources from)
      : problem(of), op(of.op), sources(from), c(channel) {}

  const Problem& problem;
  const Op& op;
  Sources sources;
  std::uint32_t c;
  bool general = op.has_general_stages();
  std::uint32_t channels = static_cast<std::uint32_t>(summed_channels(op));
  std::int64_t rows = summed_rows(op);
  int p = static_cast<int>(op.shape.p()), q = static_cast<int>(op.shape.q());

  // A convolution's prologue belongs to the channels of its input, and a layer norm's mean to a row.
  bool affine = !(op.is_convolution() && op.prologue.affine);
  double scale = affine ? given(problem.in, Port::kScale) : 0;
  double bias = affine ? given(problem.in, Port::kBias) : 0;
  double z_scale = given(problem.in, Port::kZScale, op.epilogue.residual_alpha),
         z_bias = given(problem.in, Port::kZBias);
  double gamma = given(problem.in, Port::kGamma), beta = given(problem.in, Port::kBeta);
  double mean = statistic(Port::kMean), invstd = statistic(Port::kInvStd);
  double pivot = given(problem.out, Port::kPivot);
  double coef_dy = given(problem.in, Port::kCoefDy), coef_x = given(problem.in, Port::kCoefX);
  double coef_bias = given(problem.in, Port::kCoefBias);

  TWINFUSE_PORTABLE std::uint32_t index(std::uint32_t row) const { return row * channels + c; }

  TWINFUSE_PORTABLE Raw fetch(const void* tensor, std::uint32_t row) const {
    return tensor == nullptr ? 0 : load_raw(tensor, op.dtype, index(row));
  }

  TWINFUSE_PORTABLE MaskBit fetch_bit(const void* mask, std::uint32_t row) const {
    if (mask == nullptr) return {};
    const std::uint64_t position =
        op.gate() == Gate::kBits ? index(row) : mask_position(op.gate(), rows, channels, row, c);
    return {static_cast<const std::uint8_t*>(mask)[position / 8], static_cast<std::uint8_t>(position % 8)};
  }

  // In cudnnFusedOps' packing a set bit blocks the gradient.
  TWINFUSE_PORTABLE bool passes(MaskBit bit) const {
    return ((bit.byte >> bit.shift & 1) != 0) == (op.gate() == Gate::kBits);
  }

  TWINFUSE_PORTABLE RawElement fetch(std::uint32_t row) const {
    return {{fetch(sources.x, row), fetch(sources.z, row), fetch(sources.dy, row), fetch(sources.old, row)},
            fetch_bit(sources.mask, row)};
  }

  TWINFUSE_PORTABLE Element element(std::uint32_t row, const RawElement& raw) const {
    const DType type = op.dtype;
    return {{widen(raw.x, type), widen(raw.z, type), widen(raw.dy, type), widen(raw.old, type)},
            row,
            passes(raw.mask)};
  }

  // One, if the op has no factor.
  TWINFUSE_PORTABLE double factor(std::uint32_t row) const {
    if (!general || op.factor() == Factor::kNone) return 1;
    const auto pixels =
        static_cast<std::uint32_t>(op.kind == OpKind::kConvForward ? p * q : op.shape.h * op.shape.w);
    return problem.input(Port::kFactor, factor_index(op.factor(), row, c, pixels, channels));
  }

  // The ReLU's gate of a backward op.
  TWINFUSE_PORTABLE Decision gate(const Element& at) const {
    if (op.gate() == Gate::kNone) return {};
    if (op.has_mask()) return {at.mask_passes};
    return recomputed(at.x, mean, gamma * invstd, beta, op);
  }

 private:
  TWINFUSE_PORTABLE double given(const Args& args, Port port, double otherwise = 0) const {
    return args[port] == nullptr ? otherwise : problem.read(args, port, c);
  }

  // kNorm's are those that it wrote, which are judged on their own.
  TWINFUSE_PORTABLE double statistic(Port port) const {
    return op.is_layer_norm() ? 0 : given(op.kind == OpKind::kNorm ? problem.out : problem.in, port);
  }
};

// For a kernel that is only for ops without general stages. A function that takes either kind of channel then
// leaves out their code.
struct QuickChannel : Channel {
  using Channel::Channel;
  static constexpr bool general = false;  // NOLINT(readability-identifier-naming): it hides the member.
  TWINFUSE_PORTABLE static double factor(std::uint32_t /*row*/) { return 1; }
};

template <bool kMayBeGeneral>
using ChannelFor = std::conditional_t<kMayBeGeneral, Channel, QuickChannel>;

}  // namespace twinfuse::core
