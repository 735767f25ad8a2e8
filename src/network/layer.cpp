// The public layer classes: options are validated here and become a network of one block.
#include "twinfuse/layer.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "network/builders.hpp"
#include "network/validated.hpp"

namespace twinfuse {
namespace {

using core::Geometry;
using core::LayerKind;
using core::NodeId;
using core::require;

// Of ConvBnOptions or ConvBiasOptions.
template <class Options>
Geometry convolution(const Options& options) {
  return core::filter_window(
      core::valid_window(options.kernel, options.stride, options.padding, options.dilation),
      options.in_channels, options.out_channels, options.groups);
}

template <class Options>
core::ActivationStage activation_of(const Options& options) {
  return core::valid_activation(options.activation, options.slope);
}

NodeId add_conv_bn(core::Network& network, NodeId x, const ConvBnOptions& options) {
  require(!options.conv_name.empty() && !options.bn_name.empty() && options.conv_name != options.bn_name,
          "The options conv_name and bn_name must be different and not empty.");
  const NodeId conv = network.add(core::Conv{convolution(options), options.bias}, options.conv_name, {x});
  return network.add(core::BatchNormalize{options.out_channels, core::valid_norm(options.bn)},
                     options.bn_name, {conv});
}

// Ends a layer with activation(last node [+ alpha * z]).
std::shared_ptr<const core::Network> finish(core::Network network, core::ActivationStage activation = {},
                                            bool residual = false, double alpha = 1) {
  const NodeId last = network.last();
  const std::string name = network.nodes()[last].name;
  if (residual) network.add(core::Add{alpha}, name, {last, network.add_residual()});
  if (activation.present()) network.add(core::Activate{activation}, name, {network.last()});
  return std::make_shared<core::Network>(std::move(network));
}

core::Network single(LayerKind kind, std::int64_t in_channels, core::Primitive primitive,
                     std::string name = {}) {
  core::Network network(kind, in_channels);
  network.add(primitive, std::move(name), {core::Network::kInput});
  return network;
}

struct Stage {
  std::int64_t channels;
  bool shaped;  // By the block's kernel, padding, dilation and groups; otherwise it is 1x1.
  bool strided;
};

// Of BasicBlockOptions or BottleneckOptions.
template <class Options>
std::shared_ptr<const core::Network> block(LayerKind kind, const Options& options,
                                           std::initializer_list<Stage> stages) {
  const Geometry filter = core::valid_window(options.kernel, options.stride, 0, options.dilation);
  const int down = filter.dilation_h * (filter.r - 1), across = filter.dilation_w * (filter.s - 1);
  const Padding padding =
      options.padding.value_or(Padding(down / 2, down - down / 2, across / 2, across - across / 2));
  core::Network network(kind, options.in_channels);
  NodeId value = core::Network::kInput, shortcut = core::Network::kInput;
  std::int64_t width = options.in_channels;
  int number = 0;
  for (const Stage& stage : stages) {
    if (++number > 1) value = network.add(core::Activate{core::kRelu}, "", {value});
    value = add_conv_bn(network, value,
                        {.in_channels = width,
                         .out_channels = stage.channels,
                         .kernel = stage.shaped ? options.kernel : 1,
                         .stride = stage.strided ? options.stride : 1,
                         .padding = stage.shaped ? padding : 0,
                         .dilation = stage.shaped ? options.dilation : 1,
                         .groups = stage.shaped ? options.groups : 1,
                         .bias = options.bias,
                         .bn = options.bn,
                         .conv_name = core::text("conv", number),
                         .bn_name = core::text("bn", number)});
    width = stage.channels;
  }
  if (filter.stride_h != 1 || filter.stride_w != 1 || width != options.in_channels) {
    shortcut = add_conv_bn(network, shortcut,
                           {.in_channels = options.in_channels,
                            .out_channels = width,
                            .stride = options.stride,
                            .bias = options.bias,
                            .bn = options.bn,
                            .conv_name = "downsample.0",
                            .bn_name = "downsample.1"});
  }
  network.add(core::Add{}, "", {value, shortcut});
  return finish(std::move(network), core::kRelu);
}

std::shared_ptr<const core::Network> conv_bn(const ConvBnOptions& options) {
  core::Network network(LayerKind::kConvBn, options.in_channels);
  add_conv_bn(network, core::Network::kInput, options);
  return finish(std::move(network), activation_of(options), options.residual);
}

std::shared_ptr<const core::Network> conv_bias(const ConvBiasOptions& options) {
  for (const double alpha : {options.alpha1, options.alpha2}) core::finite_alpha(alpha, "alpha1 and alpha2");
  const core::Conv conv{convolution(options), true, options.alpha1};
  return finish(single(LayerKind::kConvBias, options.in_channels, conv, options.conv_name),
                activation_of(options), options.residual, options.alpha2);
}

core::Network max_pool(const MaxPoolOptions& options) {
  const Geometry g = core::max_pooling_window(options.kernel, options.stride, options.padding);
  return single(LayerKind::kMaxPool, core::in_range(options.channels, 0, core::kMaxChannels, "channels"),
                core::PoolMax{g});
}

core::Network linear(const LinearOptions& options) {
  return single(LayerKind::kLinear, options.in_features,
                core::linear_conv(options.in_features, options.out_features, options.bias));
}

}  // namespace

TensorView ParameterInfo::view(void* data, DType dtype) const {
  if (kind != ParameterKind::kConvWeight) return {data, dtype, shape};
  return {data, dtype, shape, {shape[1] * shape[2] * shape[3], 1, shape[3] * shape[1], shape[1]}};
}

std::vector<float> ParameterInfo::initial_values(std::uint64_t seed) const {
  const bool ones = kind == ParameterKind::kBnWeight || kind == ParameterKind::kRunningVar;
  std::vector<float> values(element_count(shape), ones ? 1.0F : 0.0F);
  if (fan_in == 0) return values;
  std::uint64_t counter = core::mix(seed);
  for (const char letter : name) counter = core::mix(counter + static_cast<unsigned char>(letter));
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  for (float& value : values)
    value = static_cast<float>((2 * core::uniform(core::mix(counter++)) - 1) * bound);
  return values;
}

Layer::Layer(std::shared_ptr<const core::Network> network) : network_(std::move(network)) {}

core::Network& Layer::own_network() {
  // The copy of the pointer orders this after what another thread did before it let go of its own.
  if (std::shared_ptr(network_).use_count() > 2) network_ = std::make_shared<core::Network>(*network_);
  return const_cast<core::Network&>(*network_);
}

std::vector<ParameterInfo> Layer::parameters() const { return core::parameters(*network_); }

std::int64_t Layer::in_channels() const { return network_->in_channels(); }

Layer Layer::with_mode(Mode mode, std::string_view path) const {
  Layer copy = *this;
  const int changed = copy.own_network().set_mode(mode, path);
  require(changed > 0 || path.empty(), "The layer has no norm at or below '", path, "'.");
  return copy;
}

ConvBn::ConvBn(const ConvBnOptions& options) : Layer(conv_bn(options)) {}

BasicBlock::BasicBlock(const BasicBlockOptions& options)
    : Layer([&] {
        const std::int64_t out = options.out_channels == 0 ? options.in_channels : options.out_channels;
        return block(LayerKind::kBasic, options, {{out, true, true}, {out, true, false}});
      }()) {}

Bottleneck::Bottleneck(const BottleneckOptions& options)
    : Layer([&] {
        const std::int64_t width = core::channel_count(options.width, "width");
        const std::int64_t out = options.out_channels == 0 ? 4 * width : options.out_channels;
        return block(LayerKind::kBottleneck, options,
                     {{width, false, false}, {width, true, true}, {out, false, false}});
      }()) {}

BatchNorm::BatchNorm(const BatchNormOptions& options)
    : Layer(finish(single(LayerKind::kBatchNorm, options.channels,
                          core::BatchNormalize{core::channel_count(options.channels, "channels"),
                                               core::valid_norm(options.bn)},
                          "bn"),
                   activation_of(options), options.residual)) {}

ConvBias::ConvBias(const ConvBiasOptions& options) : Layer(conv_bias(options)) {}

Bias::Bias(const BiasOptions& options)
    : Layer(finish(single(LayerKind::kBias, options.channels,
                          core::AddBias{core::channel_count(options.channels, "channels")}),
                   activation_of(options))) {}

LayerNorm::LayerNorm(const LayerNormOptions& options)
    : Layer(finish(
          single(LayerKind::kLayerNorm, options.channels,
                 core::LayerNormalize{core::channel_count(options.channels, "channels"),
                                      core::valid_norm({.mode = options.mode, .eps = options.eps})}))) {}

MaxPool::MaxPool(const MaxPoolOptions& options) : Layer(finish(max_pool(options))) {}

GlobalAvgPool::GlobalAvgPool(const GlobalAvgPoolOptions& options)
    : Layer(finish(single(LayerKind::kAvgPool,
                          core::in_range(options.channels, 0, core::kMaxChannels, "channels"),
                          core::PoolGlobal{}))) {}

Linear::Linear(const LinearOptions& options) : Layer(finish(linear(options))) {}

Sequential::Sequential() : Layer(std::make_shared<core::Network>()) {}

Sequential& Sequential::add(const Layer& layer) {
  return add(std::to_string(network().member_count()), layer);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the released signature.
Sequential& Sequential::add(std::string name, const Layer& layer) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it may be this very sequence.
  const Layer member = layer;
  own_network().append(name, member.network());
  return *this;
}

Layer core::folded(const Layer& conv_bn) {
  const core::Network& from = conv_bn.network();
  require(from.is(LayerKind::kConvBn),
          "Only a ConvBn can be folded. Blocks and sequences fuse their own frozen batch norms.");
  const Block& block = from.blocks().front();
  const std::vector<Activate> activations = from.all<Activate>(block);
  const Conv conv{from.all<Conv>(block).front().window, true};
  return Layer(finish(single(LayerKind::kConvBias, from.in_channels(), conv, from.nodes(block).front().name),
                      activations.empty() ? ActivationStage{} : activations.front().stage,
                      from.has_residual()));
}

}  // namespace twinfuse
