// Scale, bias [+ residual] [+ ReLU]: pointwise ops.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string tail(Pattern& pattern, const Op& op) {
  if (op.has_mask()) return "only the norm engines write a packed mask";

  const Tensor y = pattern.port(Port::kY);
  const auto y_if = [&](bool last) { return last ? std::optional(y) : std::nullopt; };
  const bool residual = op.residual != core::Residual::kNone;
  Tensor value =
      pattern.scale_and_bias(pattern.port(Port::kX), Port::kScale, Port::kBias, y_if(!residual && !op.relu));
  if (residual) {
    Tensor z = pattern.port(Port::kZ);
    if (op.residual == core::Residual::kScaled) z = pattern.scale_and_bias(z, Port::kZScale, Port::kZBias);
    value = pattern.pointwise(CUDNN_POINTWISE_ADD, value, z, y_if(!op.relu));
  }
  if (op.relu) pattern.pointwise(CUDNN_POINTWISE_RELU_FWD, value, {}, y);
  return {};
}

}  // namespace twinfuse::graph
