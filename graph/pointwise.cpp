// What follows a convolution as its epilogue, or runs alone: scale, bias, factor, residual and activation.
#include "graph/ops.hpp"

namespace twinfuse::graph {

void epilogue(Pattern& pattern, const Op& op, Tensor value) {
  const core::Epilogue& stages = op.epilogue;
  const bool scaled = op.kind == core::OpKind::kTail || stages.affine == core::Affine::kScaleBias;
  const bool biased = scaled || op.kind == core::OpKind::kBias || stages.affine == core::Affine::kBias;
  const bool multiplies = stages.factor != core::Factor::kNone,
             adds = stages.residual != core::Residual::kNone;
  // The convolutions' precompiled engines want the residual before the bias.
  const bool bias_last = op.is_convolution() && !multiplies;

  // Each operand is made when its turn comes, and only the last result is a real tensor.
  std::vector<std::pair<cudnnPointwiseMode_t, std::function<Tensor()>>> steps;
  const auto with_port = [&](cudnnPointwiseMode_t mode, Port port) {
    steps.emplace_back(mode, [&pattern, port] { return pattern.port(port); });
  };
  const auto residual = [&] {
    Tensor z = pattern.port(Port::kZ);
    if (stages.residual == core::Residual::kScaled)
      return pattern.scale_and_bias(z, Port::kZScale, Port::kZBias);
    return stages.residual_alpha == 1
               ? z
               : pattern.pointwise(CUDNN_POINTWISE_MUL, z,
                                   pattern.constant(static_cast<float>(stages.residual_alpha)));
  };
  if (scaled) with_port(CUDNN_POINTWISE_MUL, Port::kScale);
  if (stages.alpha != 1 || (!biased && !stages.changes_values()))
    steps.emplace_back(CUDNN_POINTWISE_MUL,
                       [&] { return pattern.constant(static_cast<float>(stages.alpha)); });
  if (biased && !bias_last) with_port(CUDNN_POINTWISE_ADD, scaled ? Port::kBias : Port::kBeta);
  if (multiplies) with_port(CUDNN_POINTWISE_MUL, Port::kFactor);
  if (adds) steps.emplace_back(CUDNN_POINTWISE_ADD, residual);
  if (biased && bias_last) with_port(CUDNN_POINTWISE_ADD, scaled ? Port::kBias : Port::kBeta);

  const Tensor y = pattern.port(Port::kY);
  for (const auto& step : steps) {
    const bool last = &step == &steps.back() && !stages.activation.present();
    value = pattern.pointwise(step.first, value, step.second(), last ? std::optional(y) : std::nullopt);
  }
  if (stages.activation.present()) activate(pattern, stages.activation, value, y);
  if (op.has_mask()) write_mask(pattern, y);
}

std::string pointwise(Pattern& pattern, const Op& op) {
  if (breaks_mask_rule(op)) return kMaskRule;
  if (op.gate() == core::Gate::kInput) return "an activation's input is written by an op of its own";
  epilogue(pattern, op, pattern.port(Port::kX));
  return {};
}

std::string activation_grad(Pattern& pattern, const Op& op) {
  if (breaks_mask_rule(op)) return kMaskRule;
  const bool multiplies = op.factor() != core::Factor::kNone;
  if (multiplies && op.gate() != core::Gate::kNone)
    return "the engines round nothing between a gate and a factor";
  const Tensor dy = pattern.port(Port::kDy), dx = pattern.port(Port::kDx);
  if (op.gate() == core::Gate::kNone) {
    pattern.pointwise(CUDNN_POINTWISE_MUL, dy,
                      multiplies ? pattern.port(Port::kFactor) : pattern.constant(1.0F), dx);
  } else if (op.has_mask()) {
    apply_mask(pattern, dy, dx);
  } else {
    chain(pattern, op.activation(), dy,
          op.gate() == core::Gate::kInput ? pattern.port(Port::kU) : recompute_input(pattern, op).first, dx);
  }
  return {};
}

}  // namespace twinfuse::graph
