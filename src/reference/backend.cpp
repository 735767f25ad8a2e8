#include "reference/backend.hpp"

#include <new>

#include "base/text.hpp"
#include "ops/group.hpp"
#include "reference/kernels.hpp"

namespace twinfuse::reference {
namespace {

template <class T>
void dispatch(const Call<T>& call) {
  using enum core::OpKind;
  switch (call.op().kind) {
    case kConvForward:
      return conv_forward(call);
    case kWeightGrad:
      return weight_grad(call);
    case kProducts:
      return products(call);
    case kDataGrad:
      return data_grad(call);
    case kStats:
      return stats(call);
    case kFinalize:
      return finalize(call);
    case kTail:
      return tail(call);
    case kNorm:
      return norm(call);
    case kActivationMask:
      return activation_mask(call);
    case kActivationGrad:
      return activation_grad(call);
    case kTailGrad:
      return tail_grad(call);
    case kBnSums:
      return bn_sums(call);
    case kBnApply:
      return call.op().prologue.excited ? excited_apply(call) : bn_apply(call);
    case kPlaneSums:
      return plane_sums(call);
    case kExcitedSums:
      return excited_sums(call);
    case kAdd:
      return add(call);
    case kFill:
      return fill(call);
    case kFactorGrad:
      return factor_grad(call);
    case kResample:
    case kResampleGrad:
      return resample(call);
    case kShuffle:
      return shuffle(call);
    case kCopy:
    case kBias:
      return add_bias(call);
    case kBiasGrad:
      return bias_grad(call);
    case kMaxPool:
    case kPoolArgmax:
      return max_pool(call);
    case kMaxPoolGrad:
      return max_pool_grad(call);
    case kAvgPool:
      return avg_pool(call);
    case kAvgPoolGrad:
      return avg_pool_grad(call);
    case kGramMoments:
      return gram_moments(call);
    case kGramWeights:
      return gram_weights(call);
    case kGramCorrection:
      return gram_correction(call);
    case kLayerNorm:
      return layer_norm(call);
    case kLayerNormGrad:
      return layer_norm_grad(call);
    case kSyncFinalize:
    case kSyncCoefficients:
      return;  // Never offered.
  }
}

template <class T>
core::Candidate candidate(const core::Op& op, const char* name) {
  return core::ready_candidate(name, 0, [op](core::Args args, void*, Stream) {
    try {
      std::vector<Scratch<std::byte>> transient;
      for (const core::PortInfo& info : core::ports(op)) {
        if (info.transient && args[info.port] == nullptr)
          args[info.port] =
              transient.emplace_back(make_scratch<std::byte>(static_cast<std::int64_t>(info.bytes()))).get();
      }
      for (const core::Member& member : core::members(op)) {
        const core::Args own = member.pick(args);
        const Call<T> call(member.op, own);
        dispatch(call);
        call.write_back();
      }
    } catch (const std::bad_alloc&) {
      core::fail(ErrorCode::kOutOfMemory, "There is not enough host memory to compute ", core::describe(op),
                 ". Use a smaller batch.");
    }
  });
}

class CpuBackend final : public core::Backend {
 public:
  explicit CpuBackend(bool oracle) : oracle_(oracle) {}

  std::string_view name() const override { return oracle_ ? "oracle" : "reference"; }

  core::Offer offer(const core::Op& op, bool /*deterministic*/) const override {
    if (op.is_exchange()) return {};
    const bool wide = oracle_ || op.dtype == DType::kF64;
    return {.candidates = {wide ? candidate<double>(op, "cpu_f64") : candidate<float>(op, "cpu_f32")}};
  }

 private:
  bool oracle_;
};

}  // namespace

std::shared_ptr<core::Backend> make_backend() { return std::make_shared<CpuBackend>(false); }

std::shared_ptr<core::Backend> make_oracle() { return std::make_shared<CpuBackend>(true); }

}  // namespace twinfuse::reference
