#include "native/backend.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "native/conv/depthwise/offer.hpp"
#include "native/conv/gemm.hpp"
#include "native/conv/halo/offer.hpp"
#include "native/conv/linear/offer.hpp"
#include "native/conv/lines/offer.hpp"
#include "native/conv/pointwise/offer.hpp"
#include "native/conv/sm90/offer.hpp"
#include "native/norm/gram.hpp"
#include "native/norm/sm90/one_launch.hpp"
#include "native/stem/offer.hpp"
#include "ops/options.hpp"

namespace twinfuse::native {
namespace {

using core::Op;
using core::OpKind;

void launch_both_gradient_passes(const Launch& launch) {
  launch_gradient_sums(launch);
  launch_gradient_apply(launch);
}

constexpr const char* kNoBf16 =
    "A GPU below compute capability 8.0 has no tensor cores for bf16, so its convolutions are slow. Use f16.";

bool is_known(const Op& op) {
  using P = core::Prologue;
  using E = core::Epilogue;
  return core::has_only<&Op::half_scale, &Op::mode, &Op::eps, &Op::momentum, &Op::gram, &Op::resampling,
                        &Op::slices, &Op::companion, &Op::attached, &P::affine, &P::unpool, &P::excited,
                        &P::activation, &P::fork, &P::factor, &P::moments, &P::shifted, &E::corrected,
                        &E::affine, &E::alpha, &E::factor, &E::residual, &E::residual_alpha, &E::accumulate,
                        &E::spread, &E::activation, &E::activates_first, &E::pivoted, &E::relative,
                        &E::moments, &E::bn_sums>(op);
}

bool takes_slices(const Op& op) {
  using core::Family;
  if (op.epilogue.pivoted || op.epilogue.activation.passes_zero) return false;
  if (op.is_convolution()) return op.kind != OpKind::kProducts;
  if (op.prologue.excited && op.slices.z.pitch != 0) return false;
  return op.family() == Family::kPointwise || op.family() == Family::kNormGradient ||
         op.family() == Family::kWindow || op.kind == OpKind::kStats || op.kind == OpKind::kBiasGrad ||
         op.kind == OpKind::kFactorGrad || op.kind == OpKind::kAvgPool || op.kind == OpKind::kAvgPoolGrad;
}

bool can_excite(const Op& op) {
  return core::is_16_bit(op.dtype) && is_vectorized(op) && !op.prologue.fork &&
         op.factor() == core::Factor::kNone &&
         (op.gate() == core::Gate::kNone || op.gate() == core::Gate::kRecompute);
}

bool is_product_gradient(const Op& op) {
  const core::Factor factor = op.epilogue.factor;
  return op.kind == OpKind::kActivationGrad && op.epilogue == core::Epilogue{.factor = factor} &&
         op.companion == core::Companion{.link = core::Link::kDy,
                                         .kind = OpKind::kFactorGrad,
                                         .shape = op.shape,
                                         .prologue = {.factor = factor}};
}

constexpr const char* kMaskRule =
    "the tail kernel writes a mask only in element order, for a multiple of 8 channels";

bool breaks_mask_rule(const Op& op) {
  const bool is_tail = op.kind == OpKind::kTail || op.kind == OpKind::kBias || op.kind == OpKind::kCopy;
  return is_tail && op.has_mask() && !op.epilogue.activation.passes_zero &&
         (op.gate() != core::Gate::kBits || !op.has_relu() || !is_vectorized(op));
}

class NativeBackend final : public core::Backend {
 public:
  explicit NativeBackend(core::Device& device) {
    const core::Device::Scope scope(device);
    hardware_ = gpu::usable_hardware();
    try {
      cublas_ = std::make_shared<gpu::CublasLt>();
    } catch (const Error& error) {
      no_cublas_ = core::text("1x1 convolutions do without cuBLASLt, because ", error.what(), ".");
    }
  }

  std::string_view name() const override { return "native"; }
  std::string versions() const override { return cublas_ ? cublas_->version() : "no cuBLASLt"; }

  core::Offer offer(const Op& op, bool /*deterministic*/) const override {
    if (!is_known(op)) return core::refuse("the op has an option that these kernels do not know");
    if (op.dtype == DType::kF64) return core::refuse("the GPU backends do not compute in f64");
    if (op.has_slices() && !takes_slices(op)) return core::refuse("this kernel takes dense tensors only");
    if (breaks_mask_rule(op)) return core::refuse(kMaskRule);
    if (const std::string rule = broken_gram_rule(op); !rule.empty()) return core::refuse(rule);
    const Op summing = core::without(op, core::Role::kFinalize);
    Kernels kernels = hardware_.has_mma() ? stem_kernels(summing, hardware_) : Kernels{};
    append(kernels, summing.is_group() ? group(summing) : general_kernels(summing));
    core::Offer offer;
    for (const Kernel& each : kernels) offer.candidates.push_back(candidate(op, each));
    if (op.kind == OpKind::kProducts) {
      if (cublas_ && core::has_only<&Op::gram>(op))
        offer.candidates.push_back(sliced_product(cublas_, op, hardware_));
    } else if (op.is_convolution() && core::has_only<&core::Epilogue::accumulate>(op)) {
      add_plain_convolutions(op, offer);
    }
    return offer;
  }

 private:
  core::Candidate candidate(const Op& op, const Kernel& kernel) const {
    const auto run = [summing = core::without(op, core::Role::kFinalize),
                      finalize = core::member(op, core::Role::kFinalize), hardware = hardware_,
                      start = kernel.launch](const core::Args& args, void* workspace, Stream stream) {
      Launch launch{summing, args, workspace, stream, hardware};
      if (!finalize) return start(launch);
      const Launch last = launch.of(*finalize);
      for (const auto& [port, place] : finalize->places) {
        if (port != core::Port::kMoment1 && port != core::Port::kMoment2 && port != core::Port::kShift)
          launch.args[place] = nullptr;
      }
      launch.finalize = &last;
      start(launch);
    };
    return core::ready_candidate(kernel.name, kernel.workspace_bytes, run, kernel.tier);
  }

  Kernels general_kernels(const Op& op) const {
    switch (op.kind) {
      case OpKind::kConvForward:
      case OpKind::kWeightGrad:
      case OpKind::kDataGrad:
      case OpKind::kProducts:
        return convolution(op);
      case OpKind::kGramMoments:
      case OpKind::kGramWeights:
      case OpKind::kGramCorrection:
        return kernel(op, launch_gram);
      case OpKind::kLayerNorm:
        return kernel(op, launch_layer_norm);
      case OpKind::kLayerNormGrad:
        return kernel(op, launch_layer_norm, true);
      case OpKind::kStats:
        return kernel(op, launch_statistics, true);
      case OpKind::kFinalize:
        return kernel(op, launch_finalize);
      case OpKind::kTail:
      case OpKind::kAdd:
      case OpKind::kBias:
      case OpKind::kCopy:
        return tail(op);
      case OpKind::kNorm:
        return one_launch_norm(op);
      case OpKind::kSyncFinalize:
      case OpKind::kSyncCoefficients:
        return {};
      case OpKind::kActivationMask:
        return kernel(op, launch_mask);
      case OpKind::kTailGrad:
        if (op.prologue.unpool || (op.prologue.excited && !can_excite(op))) return {};
        return op.mode == Mode::kTrain ? training_gradient(op) : kernel(op, launch_gradient_apply);
      case OpKind::kActivationGrad:
        if (op.epilogue.accumulate || op.epilogue.bn_sums) return kernel(op, launch_gradient_epilogue, true);
        [[fallthrough]];
      case OpKind::kBnApply:
        if (op.prologue.unpool || (op.prologue.excited && !can_excite(op))) return {};
        return kernel(op, launch_gradient_apply);
      case OpKind::kPlaneSums:
        if (!can_excite(op)) return {};
        return {{"plane sums kernel", plane_sum_bytes(op, hardware_.multiprocessors), launch_plane_sums}};
      case OpKind::kExcitedSums:
        return can_excite(op) ? kernel(op, launch_excited_sums) : Kernels{};
      case OpKind::kBnSums:
      case OpKind::kBiasGrad:
        return op.prologue.unpool ? Kernels{} : kernel(op, launch_gradient_sums, true);
      case OpKind::kFactorGrad:
        return op.half_scale ? Kernels{} : image_sums(op);
      case OpKind::kAvgPool:
        return global_pool(op);
      case OpKind::kMaxPool:
      case OpKind::kPoolArgmax:
      case OpKind::kMaxPoolGrad:
      case OpKind::kAvgPoolGrad:
        return op.prologue.affine ? Kernels{} : kernel(op, launch_pooling);
      case OpKind::kResample:
      case OpKind::kResampleGrad:
      case OpKind::kShuffle:
      case OpKind::kFill:
        return kernel(op, launch_resampling);
    }
    return {};
  }

  Kernels group(const Op& op) const {
    if (is_product_gradient(op)) return image_sums(op);
    return op.is_convolution() ? convolution(op) : Kernels{};
  }

  Kernels tail(const Op& op) const {
    if (!op.epilogue.activation.passes_zero) return kernel(op, launch_tail);
    return op.has_general_stages() ? Kernels{} : kernel(op, launch_legacy_tail);
  }

  Kernels one_launch_norm(const Op& op) const {
    return hardware_.is_hopper() ? one_launch_norm_kernels(op, hardware_) : Kernels{};
  }

  Kernels training_gradient(const Op& op) const {
    Kernels kernels = kernel(op, launch_both_gradient_passes, true);
    append(kernels, one_launch_norm(op));
    return kernels;
  }

  static Kernels image_sums(const Op& op) {
    return {{"image sums kernel", image_sum_bytes(op), launch_image_sums}};
  }

  // One thread for all pixels of a channel is too few for a large image.
  Kernels global_pool(const Op& op) const {
    constexpr std::int64_t kFewPixels = 128;
    if (op.prologue.affine || op.epilogue.relative)
      return op.half_scale || op.slices.y.pitch != 0 ? Kernels{} : image_sums(op);
    return op.shape.h * op.shape.w > kFewPixels && op.slices.y.pitch == 0 ? image_sums(op)
                                                                          : kernel(op, launch_pooling);
  }

  Kernels convolution(const Op& op) const {
    if (op.attached.excited) return hardware_.is_hopper() ? hopper_kernels(op, hardware_) : Kernels{};
    Kernels kernels = op.has_slices() ? Kernels{} : depthwise_kernels(op, hardware_);
    if (hardware_.has_mma()) append(kernels, linear_kernels(op));
    if (hardware_.is_hopper()) append(kernels, hopper_kernels(op, hardware_));
    if (hardware_.has_mma()) append(kernels, pointwise_kernels(op, hardware_));
    if (hardware_.has_mma()) append(kernels, line_buffer_kernels(op, hardware_));
    if (hardware_.has_mma()) append(kernels, halo_kernels(op, hardware_));
    return kernels;
  }

  void add_plain_convolutions(const Op& op, core::Offer& offer) const {
    const core::Offer gemm = cublas_ ? offer_gemm(cublas_, op) : core::Offer{.warning = no_cublas_};
    offer.candidates.insert(offer.candidates.end(), gemm.candidates.begin(), gemm.candidates.end());
    offer.refusal = gemm.refusal;
    offer.warning = op.dtype == DType::kBF16 && hardware_.architecture < 80 ? kNoBf16 : gemm.warning;
    Kernel direct = kernel(op, launch_direct_convolution).front();
    direct.tier = core::Tier::kLastResort;
    offer.candidates.push_back(candidate(op, direct));
  }

  std::string broken_gram_rule(const Op& op) const {
    if (!op.is_gram() && op.kind != OpKind::kProducts) return {};
    const core::Geometry& g = op.shape;
    const int most = most_gram_channels(hardware_);
    if (core::is_16_bit(op.dtype) && g.c % kVector == 0 && g.k % kVector == 0 && std::max(g.c, g.k) <= most)
      return {};
    return core::text("the Gram form takes 16-bit activations, with a multiple of 8 channels up to ", most);
  }

  Kernels kernel(const Op& op, const Launcher& launch, bool sums = false) const {
    return {{core::text(core::name(op.kind), " kernel"),
             sums ? partial_sum_bytes(op.shape.c, hardware_.multiprocessors) : 0, launch}};
  }

  gpu::Hardware hardware_;
  std::shared_ptr<const gpu::CublasLt> cublas_;
  std::string no_cublas_;
};

}  // namespace

std::shared_ptr<core::Backend> make_backend(core::Device& device) {
  return std::make_shared<NativeBackend>(device);
}

}  // namespace twinfuse::native
