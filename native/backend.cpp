#include "native/backend.hpp"

#include "base/text.hpp"
#include "gpu/cuda_error.hpp"
#include "native/conv/gemm.hpp"
#include "native/conv/sm90/tiled_conv.hpp"
#include "native/conv/sm90/tiled_products.hpp"
#include "native/kernels.hpp"
#include "native/stem/kernels.hpp"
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

constexpr const char* kGramRule =
    "the Gram form takes 16-bit activations, with a multiple of 8 channels up to 4096";

bool suits_gram(const Op& op) {
  const core::Geometry& g = op.shape;
  return core::is_16_bit(op.dtype) && g.c % kVector == 0 && g.k % kVector == 0 && g.c <= kMostGramChannels &&
         g.k <= kMostGramChannels;
}

bool is_known(const Op& op) {
  return core::has_only<&Op::prologue, &Op::half_scale, &Op::moments, &Op::mode, &Op::residual, &Op::relu,
                        &Op::gate, &Op::fork, &Op::add, &Op::bn_sums, &Op::eps, &Op::momentum, &Op::epilogue,
                        &Op::alpha1, &Op::alpha2, &Op::gram, &Op::pivoted, &Op::corrected, &Op::pooled,
                        &Op::passes_zero, &Op::no_bias>(op);
}

class NativeBackend final : public core::Backend {
 public:
  explicit NativeBackend(core::Device& device) {
    const core::Device::Scope scope(device);
    int index = 0;
    gpu::check(cudaGetDevice(&index), "cudaGetDevice");
    gpu::check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, index),
               "cudaDeviceGetAttribute");
    int major = 0;
    gpu::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index),
               "cudaDeviceGetAttribute");
    hopper_ = major == 9;
    has_stem_kernels_ = stem_kernels_are_usable();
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
    core::Offer offer = general_offer(op);
    if (has_stem_kernels_) add_stem_candidate(op, multiprocessors_, offer);
    return offer;
  }

 private:
  core::Offer general_offer(const Op& op) const {
    if (op.dtype == DType::kF64) return core::refuse("the GPU backends do not compute in f64");
    switch (op.kind) {
      case OpKind::kConvForward:
      case OpKind::kWeightGrad:
      case OpKind::kDataGrad:
        return convolution(op);
      case OpKind::kProducts:
        return products(op);
      case OpKind::kGramMoments:
      case OpKind::kGramWeights:
      case OpKind::kGramCorrection:
        return suits_gram(op) ? kernel(op, launch_gram) : core::refuse(kGramRule);
      case OpKind::kLayerNorm:
        return kernel(op, launch_layer_norm);
      case OpKind::kLayerNormGrad:
        return kernel(op, launch_layer_norm, true);
      case OpKind::kStats:
        return kernel(op, launch_statistics, true);
      case OpKind::kFinalize:
        return kernel(op, launch_finalize);
      case OpKind::kTail:
        if (op.passes_zero) return kernel(op, launch_legacy_tail);
        if (op.has_mask() && (op.gate != core::Gate::kBits || op.shape.c % kVector != 0)) {
          return core::refuse(
              "the tail kernel writes a mask only in element order, for a multiple of 8 channels");
        }
        [[fallthrough]];
      case OpKind::kAdd:
      case OpKind::kBias:
        return kernel(op, launch_tail);
      case OpKind::kNorm:
      case OpKind::kSyncFinalize:
      case OpKind::kSyncCoefficients:
        return {};
      case OpKind::kReluMask:
        return kernel(op, launch_relu_mask);
      case OpKind::kTailGrad:
        if (op.pooled) return {};
        if (op.mode == Mode::kTrain) return kernel(op, launch_both_gradient_passes, true);
        return kernel(op, launch_gradient_apply);
      case OpKind::kReluGrad:
        if (op.add || op.bn_sums) return kernel(op, launch_gradient_epilogue, true);
        [[fallthrough]];
      case OpKind::kBnApply:
        return kernel(op, launch_gradient_apply);
      case OpKind::kBnSums:
      case OpKind::kBiasGrad:
        return kernel(op, launch_gradient_sums, true);
      case OpKind::kMaxPool:
      case OpKind::kMaxPoolGrad:
      case OpKind::kAvgPool:
      case OpKind::kAvgPoolGrad:
        return op.prologue ? core::Offer{} : kernel(op, launch_pooling);
    }
    return {};
  }

  core::Offer convolution(const Op& op) const {
    core::Offer offer;
    if (hopper_)
      offer = op.kind == OpKind::kWeightGrad ? offer_tiled_products(op, multiprocessors_)
                                             : offer_tiled_conv(op, multiprocessors_);
    if (!core::has_only<&Op::add>(op)) return offer;
    const core::Offer gemm = cublas_ ? offer_gemm(cublas_, op) : core::Offer{.warning = no_cublas_};
    offer.candidates.insert(offer.candidates.end(), gemm.candidates.begin(), gemm.candidates.end());
    offer.refusal = gemm.refusal;
    offer.warning = gemm.warning;
    offer.candidates.push_back(kernel(op, launch_direct_convolution).candidates.front());
    offer.candidates.back().tier = core::Tier::kLastResort;
    return offer;
  }

  core::Offer products(const Op& op) const {
    if (!suits_gram(op)) return core::refuse(kGramRule);
    core::Offer offer = hopper_ ? offer_tiled_products(op, multiprocessors_) : core::Offer{};
    if (cublas_) offer.candidates.push_back(sliced_product(cublas_, op, multiprocessors_));
    return offer;
  }

  core::Offer kernel(const Op& op, void (*launch)(const Launch&), bool sums = false) const {
    const auto run = [op, launch, count = multiprocessors_](const core::Args& args, void* workspace,
                                                            Stream stream) {
      launch({op, args, workspace, stream, count});
    };
    const std::size_t bytes = sums ? partial_sum_bytes(op.shape.c, multiprocessors_) : 0;
    return {{core::ready_candidate(core::text(core::name(op.kind), " kernel"), bytes, run)}};
  }

  int multiprocessors_ = 0;
  bool hopper_ = false;  // Compute capability 9.0, whose own instructions no other has.
  bool has_stem_kernels_ = false;
  std::shared_ptr<const gpu::CublasLt> cublas_;
  std::string no_cublas_;
};

}  // namespace

std::shared_ptr<core::Backend> make_backend(core::Device& device) {
  return std::make_shared<NativeBackend>(device);
}

}  // namespace twinfuse::native
