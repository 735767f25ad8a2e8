// What a public Layer holds.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/op.hpp"

namespace twinfuse::core {

enum class LayerKind {
  kConvBn,
  kBasic,
  kBottleneck,
  kBatchNorm,
  kMaxPool,
  kAvgPool,
  kLinear,
  kConvBias,
  kBias,
  kLayerNorm,
  kSequential
};

// A batch norm, and the convolution before it if there is one.
struct Unit {
  std::string conv_name;  // Empty for a batch norm alone.
  std::string bn_name;
  Geometry conv;  // Without n, h and w. Only c and k are set for a batch norm alone.
  BnOptions bn;
  bool conv_bias = false;

  bool has_conv() const { return !conv_name.empty(); }
};

struct LayerSpec {
  LayerKind kind = LayerKind::kSequential;
  std::string name = {};         // As a member of a sequence.
  std::int64_t in_channels = 0;  // Zero takes any.

  // The layers with a batch norm: units with a ReLU between them, then + shortcut, then `relu`.
  std::vector<Unit> units = {};
  std::optional<Unit> projection = {};
  bool identity = false;  // The shortcut is the layer's own input.
  bool residual = false;  // The shortcut is the caller's z.
  bool relu = false;

  Geometry window = {};  // Max pooling, ConvBias, or Linear as a 1x1 convolution. Without n, h and w.
  bool bias = false;     // Linear, ConvBias and Bias. The last two also use `relu`, and ConvBias `residual`.
  std::string conv_name = {};  // ConvBias, as are the alphas.
  double alpha1 = 1, alpha2 = 1;
  BnOptions norm = {};  // LayerNorm.

  std::vector<LayerSpec> members = {};
};

// A layer that is no sequence, with its full path.
struct PlacedLayer {
  const LayerSpec* spec;
  std::string path;
};

std::vector<PlacedLayer> flatten(const LayerSpec& spec);
std::vector<ParameterInfo> parameters(const LayerSpec& spec);
// False if a norm is in eval mode.
bool has_backward(const LayerSpec& spec);

// The ConvBias that a ConvBn folds into. Throws for any other layer.
LayerSpec folded(const LayerSpec& spec);

// `window` on an [N, H, W, C] input. Throws, naming `path`, if the input does not fit it.
Geometry place(const Geometry& window, const Shape& input, const std::string& path);
// [N, H, W, C] of the layer's input. Throws if a size or the type is out of range.
Shape input_shape(const LayerSpec& spec, const InputShape& input);
// Throws, naming the layer, if a shape on the way does not fit. A `synchronized` batch norm may have one
// value a channel.
Shape output_shape(const LayerSpec& spec, const Shape& input, const std::string& path = {},
                   bool synchronized = false);

}  // namespace twinfuse::core
