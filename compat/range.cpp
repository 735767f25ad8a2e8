#include "compat/range.hpp"

#include <vector>

#include "core/text.hpp"

namespace twinfuse::compat {

std::string out_of_range(const core::Op& op, const core::Args& args, core::Device& device, Stream stream) {
  const bool finalizes = op.kind == core::OpKind::kFinalize || op.kind == core::OpKind::kSyncFinalize;
  if (!finalizes || op.dtype == DType::kF64 || (op.moments != core::Moments::kRaw && !op.centred)) return {};
  const auto download = [&](core::Port port) {
    std::vector<float> values(op.shape.c);
    device.copy(values.data(), args[port], values.size() * sizeof(float), stream);
    return values;
  };
  const auto mean = download(core::Port::kMean), invstd = download(core::Port::kInvStd);
  const auto gamma = op.half_scale ? download(core::Port::kGamma) : std::vector<float>();
  const char* form = op.half_scale ? "an f16 scale and bias"
                     : op.centred  ? "the Gram form's products"
                                   : "raw sums";
  const double limit = op.half_scale ? kHalfScaleRange : kRawSumRange;
  for (std::size_t c = 0; c < mean.size(); ++c) {
    const double deviations = std::abs(mean[c] * invstd[c]);
    const double scale = op.half_scale ? std::abs(gamma[c] * invstd[c]) : 0;
    if (deviations > limit) {
      return core::text("channel ", c, " has a mean of ", deviations, " standard deviations, and ", form,
                        " lose accuracy beyond ", limit);
    }
    if (scale > core::largest(DType::kF16)) {
      return core::text("channel ", c, " has a folded scale of ", scale, ", which f16 cannot hold");
    }
  }
  return {};
}

}  // namespace twinfuse::compat
