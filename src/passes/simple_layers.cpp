// The layers without a batch norm, each of which has only one schedule.
#include "base/text.hpp"
#include "passes/lowering.hpp"

namespace twinfuse::layers {
namespace {

using core::Binding;
using core::LayerKind;
using core::Op;
using core::OpKind;
using enum core::Port;

Backward write_pool(const Site& site, TensorId x, TensorId y) {
  const bool max = site.layer.kind == LayerKind::kMaxPool;
  core::Geometry window = site.layer.window;
  if (max) window.k = site.input[3];
  Op op{max ? OpKind::kMaxPool : OpKind::kAvgPool, core::place(window, site.input, site.path),
        site.settings.dtype};
  const std::string label = site.label(max ? "maxpool" : "avgpool");
  const Binding forward = site.program.add(op, {{kX, x}, {kY, y}}, label);
  if (max) site.deciders.push_back({op, forward});
  op.kind = max ? OpKind::kMaxPoolGrad : OpKind::kAvgPoolGrad;
  return [=](const Gradients& g) {
    if (g.dx != kNoTensor) site.program.add(op, forward.with({{kDy, g.dy}, {kDx, g.dx}}), label);
  };
}

// ConvBias; Linear, which is a 1x1 one whose bias is optional; and Bias, which has no convolution.
Backward write_affine(const Site& site, TensorId x, TensorId z, TensorId y) {
  const core::LayerSpec& layer = site.layer;
  const bool convolves = layer.kind != LayerKind::kBias;
  const std::string weight = core::join_path(layer.conv_name, "weight"),
                    bias = core::join_path(layer.conv_name, "bias");
  const std::string label = layer.conv_name.empty() ? site.label(convolves ? "linear" : "bias")
                                                    : core::join_path(site.path, layer.conv_name);
  const Op conv{OpKind::kConvForward, core::place(layer.window, site.input, site.path), site.settings.dtype,
                site.settings.tf32};
  const auto on_output = [=](Op op, const Binding& tensors) {
    op.shape = conv.shape.output();
    op.dtype = conv.dtype;
    return site.program.add(op, tensors, label);
  };

  const Binding forward{{kX, x},
                        {kZ, z},
                        {kY, y},
                        {kW, convolves ? site.parameter(weight) : kNoTensor},
                        {kBeta, layer.bias ? site.parameter(bias) : kNoTensor}};
  if (convolves) {
    Op op = conv;
    op.epilogue = layer.bias ? core::Epilogue::kBias : core::Epilogue::kNone;
    op.residual = layer.residual ? core::Residual::kPlain : core::Residual::kNone;
    op.relu = layer.relu;
    op.alpha1 = layer.alpha1;
    op.alpha2 = layer.residual ? layer.alpha2 : 1;
    site.program.add(op, forward, label);
  } else {
    on_output({.kind = OpKind::kBias, .relu = layer.relu}, forward);
  }
  const auto take_mask = [=] {
    return on_output({.kind = OpKind::kReluMask, .gate = core::Gate::kBits}, {{kY, y}});
  };
  const bool saves_mask = layer.relu && site.settings.plain && site.settings.backward;
  const Binding decided = saves_mask ? take_mask() : Binding{{kY, y}};
  if (layer.relu) {
    const core::Gate gate = saves_mask ? core::Gate::kBits : core::Gate::kNone;
    site.deciders.push_back(
        {{.kind = OpKind::kReluGrad, .shape = conv.shape.output(), .dtype = conv.dtype, .gate = gate},
         decided});
  }

  return [=](const Gradients& g) {
    const auto scaled = [&](TensorId from, double alpha, TensorId into) {
      return on_output({.kind = OpKind::kReluGrad, .alpha1 = alpha}, {{kDy, from}, {kDx, into}})[kDx];
    };
    // dx or dz may be the gated gradient itself, which is then written straight there.
    const TensorId same =
        !convolves ? g.dx : (site.layer.residual && site.layer.alpha2 == 1 ? g.dz : kNoTensor);
    TensorId gated = g.dy;
    if (site.layer.relu) {
      const Binding mask = saves_mask ? decided : take_mask();
      gated = on_output({.kind = OpKind::kReluGrad, .gate = core::Gate::kBits},
                        mask.with({{kDy, g.dy}, {kDx, same}}))[kDx];
    } else if (same != kNoTensor) {
      scaled(gated, 1, same);
    }
    if (site.layer.bias)
      on_output({.kind = OpKind::kBiasGrad}, {{kDy, gated}, {kDBeta, site.gradient(bias)}});
    if (!convolves) return;
    if (site.layer.residual && same == kNoTensor) scaled(gated, site.layer.alpha2, g.dz);
    const TensorId dy = site.layer.alpha1 == 1 ? gated : scaled(gated, site.layer.alpha1, kNoTensor);
    const Binding tensors = forward.with({{kDy, dy}, {kDx, g.dx}, {kDw, site.gradient(weight)}});
    site.program.add({OpKind::kWeightGrad, conv.shape, conv.dtype, conv.tf32}, tensors, label);
    if (g.dx != kNoTensor)
      site.program.add({OpKind::kDataGrad, conv.shape, conv.dtype, conv.tf32}, tensors, label);
  };
}

Backward write_layer_norm(const Site& site, TensorId x, TensorId y) {
  const core::Geometry shape{site.input[0], site.input[1], site.input[2], site.input[3]};
  const std::string label = site.label("layernorm");
  const Op op{.kind = OpKind::kLayerNorm,
              .shape = shape,
              .dtype = site.settings.dtype,
              .mode = site.settings.backward ? Mode::kTrain : Mode::kEval,
              .eps = site.layer.norm.eps};
  const Binding forward = site.program.add(
      op, {{kX, x}, {kY, y}, {kGamma, site.parameter("weight")}, {kBeta, site.parameter("bias")}}, label);
  return [=](const Gradients& g) {
    const Binding tensors = forward.with(
        {{kDy, g.dy}, {kDx, g.dx}, {kDGamma, site.gradient("weight")}, {kDBeta, site.gradient("bias")}});
    site.program.add({OpKind::kLayerNormGrad, shape, op.dtype}, tensors, label);
  };
}

}  // namespace

Backward write_simple(const Site& site, TensorId x, TensorId z, TensorId y) {
  const LayerKind kind = site.layer.kind;
  if (kind == LayerKind::kMaxPool || kind == LayerKind::kAvgPool) return write_pool(site, x, y);
  return kind == LayerKind::kLayerNorm ? write_layer_norm(site, x, y) : write_affine(site, x, z, y);
}

}  // namespace twinfuse::layers
