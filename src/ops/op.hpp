// An op is a plain value. Its ports say what it reads and writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.hpp"
#include "twinfuse/layer.hpp"

namespace twinfuse::core {

// Below, M = n * h * w, xhat = (x - mean) * invstd, and g is dy after the op's gate. Brackets are optional.
enum class OpKind {
  kConvForward,  // y = conv([relu(x * scale + bias)] or x, w); [moments of y, or the epilogue]
  kWeightGrad,   // dw from dy and the same input
  kProducts,  // products = dy^T x as wide as statistics, and sums = sum(dy). With `gram`, x stands in for dy.
  kDataGrad,  // dx = conv_transpose(dy, w) [+ dx, or + the correction], gated; [kBnSums reads it as dy]
  kStats,     // moments of x
  kFinalize,  // moments or running values to mean, invstd, scale = gamma * invstd, bias = beta - mean * scale
  kTail,      // y = [relu](x * scale + bias [+ z [* z_scale + z_bias]]); [mask]
  kNorm,      // kStats, kFinalize and kTail in one, for training; a residual is plain
  kReluMask,  // mask of y, which is an input here
  kReluGrad,  // dx = alpha1 * g; or with `add` or `bn_sums`, all that kDataGrad does after its convolution
  kTailGrad,  // [dz = g]; training: dgamma, dbeta, dx = gamma * invstd * (g - (dbeta + xhat * dgamma) / M)
              //           frozen: dx = gamma * invstd * g
  kBnSums,    // dbeta = sum(g), dgamma = sum(g * xhat); training adds kBnApply's coefficients
  kBnApply,   // dx = coef_dy * dy + coef_x * x + coef_bias
  kAdd,       // y += alpha1 * x
  kBias,      // y = [relu](alpha1 * x [+ alpha2 * z] [+ beta])
  kBiasGrad,  // dbeta = sum(dy)
  kMaxPool,   // y, and argmax = row * s + column in the window: the first maximum, or the last NaN. After a
              // prologue, any that is the maximum within rounding.
  kMaxPoolGrad,  // dx from dy and argmax
  kAvgPool,      // y[n, c] = mean over h and w
  kAvgPoolGrad,
  // The exchanges of a synchronized batch norm, where M is that of all ranks. No backend is asked for them.
  kSyncFinalize,      // kFinalize of all ranks' moments. With `add`, the running mean also takes in `shift`.
  kSyncCoefficients,  // kBnApply's coefficients, from all ranks' dgamma and dbeta
  // A batch norm after a 1x1 convolution w, without that convolution's output. mu = sums / M is the mean of
  // its input, s = gamma * invstd, and b = -s * invstd * dgamma / M.
  kGramMoments,     // w_cov = w (products / M - mu mu^T); the centred moments of the output; shift = w pivot
  kGramWeights,     // G = products - dbeta mu^T; dgamma = invstd * rowsum(G * w); dw = s G + M b w_cov;
                    // scaled_w = s w
  kGramCorrection,  // Q = w^T diag(b) w = diag(scale) correction, where scale = sum(|b w|) / sqrt(k) keeps it
                    // in f16's range; bias = -Q mu - scaled_w^T dbeta / M
  kLayerNorm,  // y = xhat * gamma + beta over each row's channels; training adds each row's mean and invstd
  kLayerNormGrad,  // dx, dgamma and dbeta of that
};

// What the ports moment1 and moment2 hold for each channel, of the tensor as it is stored. The count is part
// of the op's shape.
enum class Moments {
  kNone,
  kCentred,  // mean, and sum of (x - mean)^2
  kRaw,      // sum of x, and sum of x^2: cuDNN's form, for 16-bit activations only
};

// How the ReLU's decisions pass from forward to backward. Every form blocks the gradient at exactly zero,
// unless Op::passes_zero is set.
enum class Gate {
  kNone,
  kRecompute,    // From xhat * gamma + beta; no tensor.
  kBits,         // A mask with one bit an element, lowest first, set where the gradient passes.
  kLegacyWords,  // A mask in cudnnFusedOps' packing; see mask.hpp.
};

enum class Residual { kNone, kPlain, kScaled };

// What a convolution does to its result. It excludes a prologue and moments.
enum class Epilogue {
  kNone,
  kBias,       // As kBias does.
  kScaleBias,  // As kTail does, with an f32 scale. A mask is in Gate::kBits, and follows y as it is stored.
};

// The input is [n, h, w, c]. The rest matters to convolutions and max pooling, whose output is [n, p, q, k].
struct Geometry {
  std::int64_t n = 1, h = 1, w = 1, c = 1, k = 1;
  int r = 1, s = 1;
  int stride_h = 1, stride_w = 1;
  int pad_top = 0, pad_bottom = 0, pad_left = 0, pad_right = 0;
  int dilation_h = 1, dilation_w = 1;
  std::int64_t groups = 1;

  TWINFUSE_PORTABLE std::int64_t p() const {
    return (h + pad_top + pad_bottom - std::int64_t{dilation_h} * (r - 1) - 1) / stride_h + 1;
  }
  TWINFUSE_PORTABLE std::int64_t q() const {
    return (w + pad_left + pad_right - std::int64_t{dilation_w} * (s - 1) - 1) / stride_w + 1;
  }
  TWINFUSE_PORTABLE std::int64_t rows() const { return n * h * w; }
  TWINFUSE_PORTABLE std::int64_t output_rows() const { return n * p() * q(); }
  // The input or the output alone, for ops that work on each channel.
  Geometry input() const { return {.n = n, .h = h, .w = w, .c = c}; }
  Geometry output() const { return {.n = n, .h = p(), .w = q(), .c = k}; }
  Shape input_shape() const { return {n, h, w, c}; }
  // Whether the convolution is a plain matrix product.
  bool is_pointwise() const {
    return r == 1 && s == 1 && stride_h == 1 && stride_w == 1 && groups == 1 && p() == h && q() == w;
  }
  bool operator==(const Geometry&) const = default;
};

// Fields that a kind does not use keep their defaults.
struct Op {
  OpKind kind = OpKind::kConvForward;
  Geometry shape = {};
  DType dtype = DType::kF32;  // Of activations, conv weights and their gradients.
  bool tf32 = false;          // An f32 convolution may round its inputs to TF32.
  bool prologue = false;
  bool half_scale = false;  // The scale and bias ports are f16, as cuDNN's f16 fusions need. Training only.
  Moments moments = Moments::kNone;
  Mode mode = Mode::kTrain;
  Residual residual = Residual::kNone;
  bool relu = false;
  Gate gate = Gate::kNone;
  bool fork = false;
  bool add = false;
  bool bn_sums = false;  // Comes with a gate.
  double eps = 0;
  double momentum = 0;
  Epilogue epilogue = Epilogue::kNone;
  double alpha1 = 1;
  double alpha2 = 1;
  bool gram = false;
  // kTail writes each channel's pivot and takes it off y. kFinalize adds the shift that this caused back to
  // the running mean.
  bool pivoted = false;
  bool corrected = false;  // kDataGrad adds scale * (z correction^T) + bias, where z is shaped like dx.
  bool pooled = false;     // kTailGrad starts with kMaxPoolGrad, whose shape it has. Never with `fork`.
  // For a kTail that writes Gate::kLegacyWords by cudnnFusedOps' rule: only a negative input of the ReLU
  // blocks the gradient.
  bool passes_zero = false;
  bool no_bias = false;  // kBias has no beta, which leaves a residual and a ReLU.

  // Of every per-channel port but scale and bias.
  TWINFUSE_PORTABLE DType stat_dtype() const { return dtype == DType::kF64 ? DType::kF64 : DType::kF32; }
  TWINFUSE_PORTABLE DType scale_dtype() const { return half_scale ? DType::kF16 : stat_dtype(); }
  TWINFUSE_PORTABLE bool has_mask() const { return gate == Gate::kBits || gate == Gate::kLegacyWords; }
  TWINFUSE_PORTABLE bool is_convolution() const { return kind <= OpKind::kDataGrad; }
  TWINFUSE_PORTABLE bool is_layer_norm() const { return kind >= OpKind::kLayerNorm; }
  TWINFUSE_PORTABLE bool is_gram() const { return kind >= OpKind::kGramMoments && !is_layer_norm(); }
  bool is_exchange() const { return kind == OpKind::kSyncFinalize || kind == OpKind::kSyncCoefficients; }
  bool convolves_and_sums() const { return is_convolution() && (moments != Moments::kNone || bn_sums); }
  // One pass with no sum in it, so bound by memory whoever runs it.
  bool is_elementwise() const {
    return kind == OpKind::kTail || kind == OpKind::kReluGrad || kind == OpKind::kBnApply ||
           kind == OpKind::kBias || (kind == OpKind::kTailGrad && mode != Mode::kTrain);
  }
  bool operator==(const Op&) const = default;
};

enum class Port {
  // Dense NHWC, or KRSC.
  kX,
  kZ,
  kY,
  kDy,
  kDx,
  kDz,
  kW,
  kScaledW,
  kCorrection,
  kDw,
  // One value a channel. A layer norm's mean and invstd have one a row.
  kScale,
  kBias,
  kZScale,
  kZBias,
  kMoment1,
  kMoment2,
  kGamma,
  kBeta,
  kRunningMean,
  kRunningVar,
  kMean,
  kInvStd,
  kPivot,
  kShift,
  kSums,
  kDGamma,
  kDBeta,
  kCoefDy,
  kCoefX,
  kCoefBias,
  // [k, 1, 1, c], as wide as statistics.
  kProducts,
  kWCov,
  // Bytes.
  kMask,
  kArgmax,
};
inline constexpr int kPortCount = static_cast<int>(Port::kArgmax) + 1;

TWINFUSE_PORTABLE bool is_per_channel(Port port) { return port >= Port::kScale && port <= Port::kCoefBias; }

TWINFUSE_PORTABLE DType port_dtype(const Op& op, Port port) {
  if (port <= Port::kDw) return op.dtype;
  if (port <= Port::kZBias) return op.scale_dtype();
  return port <= Port::kWCov ? op.stat_dtype() : DType::kU8;
}

// What a pivoted tail takes off a channel: its result where x is the mean. The type holds it exactly.
TWINFUSE_PORTABLE double pivot_of(DType dtype, double beta) { return round_to(dtype, relu(beta)); }

// Whether a finalizing op's batch is the same value in every row. Its scale is then zero and its bias is
// beta, which is exact where x * scale and mean * scale would only nearly cancel.
TWINFUSE_PORTABLE bool is_constant(const Op& op, double variance) {
  return op.moments == Moments::kCentred && variance == 0;
}

enum class Access { kRead, kWrite, kUpdate };

struct PortInfo {
  Port port;
  Access access;
  DType dtype;
  Shape shape;

  bool reads() const { return access != Access::kWrite; }
  bool writes() const { return access != Access::kRead; }
  std::size_t bytes() const { return element_count(shape) * size_of(dtype); }
};

// One pointer for each of an op's ports, 16-byte aligned, and null for the rest. Outputs overlap nothing.
struct Args {
  void* pointers[kPortCount] = {};

  TWINFUSE_PORTABLE void*& operator[](Port port) { return pointers[static_cast<int>(port)]; }
  TWINFUSE_PORTABLE void* operator[](Port port) const { return pointers[static_cast<int>(port)]; }
  template <class T>
  TWINFUSE_PORTABLE T* as(Port port) const {
    return static_cast<T*>((*this)[port]);
  }
};

std::vector<PortInfo> ports(const Op& op);
std::string_view name(OpKind kind);
std::string_view name(Port port);
// One line that tells the op from every other; reports print it and caches use it as a key.
std::string describe(const Op& op);
// The bytes that the op must move, per-channel ports aside. An input counts twice if a reduction comes first.
std::size_t traffic(const Op& op);
// The multiplications and additions of a convolution. Zero for the other ops, which memory alone bounds.
double flops(const Op& op);

}  // namespace twinfuse::core
