// Layers are immutable descriptions. They hold no parameters and are cheap to copy.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "twinfuse/tensor.hpp"

namespace twinfuse::core {
class Network;
}

#pragma GCC visibility push(default)
namespace twinfuse {

enum class Mode {
  kTrain,   // Batch statistics; the running ones are updated.
  kFrozen,  // Running statistics, with a backward pass.
  kEval,    // Running statistics, forward only.
};

// Each has the values and gradients of its namesake in PyTorch, also at its kinks.
enum class Activation {
  kNone,
  kRelu,
  kRelu6,
  kLeakyRelu,  // Its slope below zero is an option beside it.
  kSilu,
  kHardswish,
  kHardsigmoid,
  kSigmoid,
  kGelu,
  kGeluTanh,
  kMish,
};

inline constexpr double kDefaultSlope = 0.01;

struct Size2 {
  constexpr Size2(int both) : h(both), w(both) {}
  constexpr Size2(int height, int width) : h(height), w(width) {}
  int h, w;
};

struct Padding {
  constexpr Padding(int all) : Padding(all, all) {}
  constexpr Padding(int height, int width) : Padding(height, height, width, width) {}
  constexpr Padding(int above, int below, int before, int after)
      : top(above), bottom(below), left(before), right(after) {}
  int top, bottom, left, right;
};

// As in PyTorch: `momentum` weighs the new value, and the running variance is unbiased.
struct BnOptions {
  Mode mode = Mode::kTrain;
  double eps = 1e-5;
  double momentum = 0.1;
};

enum class ParameterKind {
  kConvWeight,    // [K, C / groups, R, S]
  kLinearWeight,  // [out, in]
  kBias,          // [out]
  kBnWeight,      // [C], as are the rest. Layer norm and layer scale use these two kinds too.
  kBnBias,
  kRunningMean,
  kRunningVar,
};

// One parameter or running statistic, with PyTorch's name and shape.
struct ParameterInfo {
  std::string name;
  ParameterKind kind = ParameterKind::kConvWeight;
  Shape shape;
  std::int64_t fan_in = 0;  // Inputs to one output, for conv and linear weights and their bias.

  bool trainable() const { return kind != ParameterKind::kRunningMean && kind != ParameterKind::kRunningVar; }
  // True for weights that are used in the activations' type; the rest are used in f32.
  bool follows_activations() const {
    return kind == ParameterKind::kConvWeight || kind == ParameterKind::kLinearWeight;
  }
  // A view of element_count(shape) values in the layout that needs no conversion: KRSC for conv weights.
  TensorView view(void* data, DType dtype = DType::kF32) const;
  // PyTorch's default initial values, fixed by the seed and the name. They suit any layout.
  std::vector<float> initial_values(std::uint64_t seed) const;
};

// The base of all layers. The derived classes only construct it, so slicing loses nothing.
class Layer {
 public:
  explicit Layer(std::shared_ptr<const core::Network> network);

  // In the order in which a plan takes them.
  std::vector<ParameterInfo> parameters() const;
  // Zero for a layer that takes any count, which is pooling alone.
  std::int64_t in_channels() const;
  // A copy with every norm at or below `path` ("layer1", "layer1.0.bn2"; all if empty) in `mode`.
  Layer with_mode(Mode mode, std::string_view path = {}) const;

  const core::Network& network() const { return *network_; }  // For the library's own use.

 protected:
  // To be changed. It is copied first if another layer shares it.
  core::Network& own_network();

 private:
  std::shared_ptr<const core::Network> network_;
};

struct ConvBnOptions {
  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;
  Size2 kernel = 1;
  Size2 stride = 1;
  Padding padding = 0;
  Size2 dilation = 1;
  std::int64_t groups = 1;
  bool bias = false;  // A conv bias before the batch norm.
  Activation activation = Activation::kNone;
  bool residual = false;  // Adds the input `z` before the activation.
  BnOptions bn = {};
  std::string conv_name = "conv";  // The parameters' prefixes.
  std::string bn_name = "bn";
  double slope = kDefaultSlope;  // A leaky ReLU's.
};

// y = activation(bn(conv(x)) + z)
class ConvBn : public Layer {
 public:
  explicit ConvBn(const ConvBnOptions& options);
};

struct BasicBlockOptions {
  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;  // Zero means in_channels.
  Size2 stride = 1;
  // These four shape the two main convolutions.
  Size2 kernel = 3;
  std::optional<Padding> padding = std::nullopt;  // Unset keeps the size; an odd total leaves one more after.
  Size2 dilation = 1;
  std::int64_t groups = 1;
  bool bias = false;  // Gives every convolution a bias.
  BnOptions bn = {};
};

// torchvision's block of two 3x3 convolutions. The shortcut is a projection if the shape changes.
class BasicBlock : public Layer {
 public:
  explicit BasicBlock(const BasicBlockOptions& options);
};

struct BottleneckOptions {
  std::int64_t in_channels = 0;
  std::int64_t width = 0;
  std::int64_t out_channels = 0;  // Zero means 4 * width.
  Size2 stride = 1;
  // These four shape the middle convolution; `groups` makes a ResNeXt block.
  Size2 kernel = 3;
  std::optional<Padding> padding = std::nullopt;  // Unset keeps the size; an odd total leaves one more after.
  Size2 dilation = 1;
  std::int64_t groups = 1;
  bool bias = false;  // Gives every convolution a bias.
  BnOptions bn = {};
};

// torchvision's 1x1, 3x3, 1x1 block, with the stride on the 3x3.
class Bottleneck : public Layer {
 public:
  explicit Bottleneck(const BottleneckOptions& options);
};

struct BatchNormOptions {
  std::int64_t channels = 0;
  Activation activation = Activation::kNone;
  bool residual = false;
  BnOptions bn = {};
  double slope = kDefaultSlope;
};

// y = activation(bn(x) + z). Its parameters are bn.weight, bn.bias and so on.
class BatchNorm : public Layer {
 public:
  explicit BatchNorm(const BatchNormOptions& options);
};

struct ConvBiasOptions {
  std::int64_t in_channels = 0;
  std::int64_t out_channels = 0;
  Size2 kernel = 1;
  Size2 stride = 1;
  Padding padding = 0;
  Size2 dilation = 1;
  std::int64_t groups = 1;
  Activation activation = Activation::kNone;
  bool residual = false;
  double alpha1 = 1;
  double alpha2 = 1;
  std::string conv_name = "conv";
  double slope = kDefaultSlope;
};

// y = activation(alpha1 * conv(x) + alpha2 * z + bias). Its parameters are conv.weight and conv.bias.
class ConvBias : public Layer {
 public:
  explicit ConvBias(const ConvBiasOptions& options);
};

struct BiasOptions {
  std::int64_t channels = 0;
  Activation activation = Activation::kNone;
  double slope = kDefaultSlope;
};

// y = activation(x + bias)
class Bias : public Layer {
 public:
  explicit Bias(const BiasOptions& options);
};

struct LayerNormOptions {
  std::int64_t channels = 0;
  double eps = 1e-5;
  Mode mode = Mode::kTrain;  // kEval saves nothing and has no backward pass; kFrozen is the same as kTrain.
};

// Normalizes the channels of each pixel, or each row of [N, C]. Its parameters are weight and bias.
class LayerNorm : public Layer {
 public:
  explicit LayerNorm(const LayerNormOptions& options);
};

struct MaxPoolOptions {
  std::int64_t channels = 0;  // May stay zero unless this is the first layer.
  Size2 kernel = 2;
  Size2 stride = 0;  // Zero is the kernel's size, as in PyTorch.
  Padding padding = 0;
};

class MaxPool : public Layer {
 public:
  explicit MaxPool(const MaxPoolOptions& options);
};

struct GlobalAvgPoolOptions {
  std::int64_t channels = 0;  // May stay zero unless this is the first layer.
};

// [N, H, W, C] to [N, 1, 1, C].
class GlobalAvgPool : public Layer {
 public:
  explicit GlobalAvgPool(const GlobalAvgPoolOptions& options = {});
};

struct LinearOptions {
  std::int64_t in_features = 0;
  std::int64_t out_features = 0;
  bool bias = true;
};

// y = x weight^T + bias, on the channels of each pixel.
class Linear : public Layer {
 public:
  explicit Linear(const LinearOptions& options);
};

// Layers run one after the other, planned as one. A member's name prefixes its parameters.
class Sequential : public Layer {
 public:
  Sequential();
  // Names the member by its position, as PyTorch does.
  Sequential& add(const Layer& layer);
  // An empty name adds no prefix.
  Sequential& add(std::string name, const Layer& layer);
};

}  // namespace twinfuse
#pragma GCC visibility pop
