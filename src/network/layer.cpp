// The public layer classes: options are validated here and become a network of one block.
#include "twinfuse/layer.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "network/builders.hpp"

namespace twinfuse {
namespace {

using core::Geometry;
using core::LayerKind;
using core::Network;
using core::NodeId;
using core::require;

constexpr std::int64_t kMaxChannels = 1 << 20;
constexpr std::int64_t kMaxWindow = 1 << 12;

std::int64_t in_range(std::int64_t value, std::int64_t low, std::int64_t high, std::string_view option) {
  require(value >= low && value <= high, "The option ", option, " is ", value, "; it must be from ", low,
          " to ", high, ".");
  return value;
}

std::int64_t channels(std::int64_t value, std::string_view option) {
  return in_range(value, 1, kMaxChannels, option);
}

Geometry window(Size2 kernel, Size2 stride, Padding padding, Size2 dilation = 1) {
  for (const int value : {kernel.h, kernel.w}) in_range(value, 1, kMaxWindow, "kernel");
  for (const int value : {stride.h, stride.w}) in_range(value, 1, kMaxWindow, "stride");
  for (const int value : {dilation.h, dilation.w}) in_range(value, 1, kMaxWindow, "dilation");
  for (const int value : {padding.top, padding.bottom, padding.left, padding.right}) {
    in_range(value, 0, kMaxWindow, "padding");
  }
  return {.r = kernel.h,
          .s = kernel.w,
          .stride_h = stride.h,
          .stride_w = stride.w,
          .pad_top = padding.top,
          .pad_bottom = padding.bottom,
          .pad_left = padding.left,
          .pad_right = padding.right,
          .dilation_h = dilation.h,
          .dilation_w = dilation.w};
}

BnOptions checked(const BnOptions& bn) {
  require(bn.eps > 0 && core::is_finite(bn.eps), "The option eps is ", bn.eps, "; it must be above 0.");
  require(bn.momentum >= 0 && bn.momentum <= 1, "The option momentum is ", bn.momentum,
          "; it must be from 0 to 1.");
  return bn;
}

void require_filter_size(const Geometry& g) {
  const Shape shape{g.k, g.c / g.groups, g.r, g.s};
  require(element_count(shape) < std::int64_t{1} << 31, "A weight of shape ", core::shape_text(shape),
          " is over the limit of 2^31 - 1 elements.");
}

// Of ConvBnOptions or ConvBiasOptions.
template <class Options>
Geometry convolution(const Options& options) {
  Geometry g = window(options.kernel, options.stride, options.padding, options.dilation);
  g.c = channels(options.in_channels, "in_channels");
  g.k = channels(options.out_channels, "out_channels");
  g.groups = channels(options.groups, "groups");
  require(g.c % g.groups == 0 && g.k % g.groups == 0, "The option groups is ", g.groups,
          "; it must divide both the ", g.c, " input and the ", g.k, " output channels.");
  require_filter_size(g);
  return g;
}

NodeId add_conv_bn(Network& network, NodeId x, const ConvBnOptions& options) {
  require(!options.conv_name.empty() && !options.bn_name.empty() && options.conv_name != options.bn_name,
          "The options conv_name and bn_name must be different and not empty.");
  const NodeId conv = network.add(core::Conv{convolution(options), options.bias}, options.conv_name, {x});
  return network.add(core::BatchNormalize{options.out_channels, checked(options.bn)}, options.bn_name,
                     {conv});
}

// Ends a layer with activation(last node [+ alpha * z]).
std::shared_ptr<const Network> finish(Network network, Activation activation = Activation::kNone,
                                      bool residual = false, double alpha = 1) {
  const NodeId last = network.output();
  const std::string name = network.nodes()[last].name;
  if (residual) network.add(core::Add{alpha}, name, {last, network.add_residual()});
  require(activation == Activation::kNone || activation == Activation::kRelu, "The option activation is ",
          static_cast<int>(activation), ", which is no Activation.");
  if (activation == Activation::kRelu) network.add(core::Relu{}, name, {network.output()});
  return std::make_shared<Network>(std::move(network));
}

Network single(LayerKind kind, std::int64_t in_channels, core::Primitive primitive, std::string name = {}) {
  Network network(kind, in_channels);
  network.add(primitive, std::move(name), {Network::kInput});
  return network;
}

struct Stage {
  std::int64_t channels;
  bool shaped;  // By the block's kernel, padding, dilation and groups; otherwise it is 1x1.
  bool strided;
};

// Of BasicBlockOptions or BottleneckOptions.
template <class Options>
std::shared_ptr<const Network> block(LayerKind kind, const Options& options,
                                     std::initializer_list<Stage> stages) {
  const Geometry filter = window(options.kernel, options.stride, 0, options.dilation);
  const int down = filter.dilation_h * (filter.r - 1), across = filter.dilation_w * (filter.s - 1);
  const Padding padding =
      options.padding.value_or(Padding(down / 2, down - down / 2, across / 2, across - across / 2));
  Network network(kind, options.in_channels);
  NodeId value = Network::kInput, shortcut = Network::kInput;
  std::int64_t width = options.in_channels;
  int number = 0;
  for (const Stage& stage : stages) {
    if (++number > 1) value = network.add(core::Relu{}, "", {value});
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
  return finish(std::move(network), Activation::kRelu);
}

std::shared_ptr<const Network> conv_bn(const ConvBnOptions& options) {
  Network network(LayerKind::kConvBn, options.in_channels);
  add_conv_bn(network, Network::kInput, options);
  return finish(std::move(network), options.activation, options.residual);
}

std::shared_ptr<const Network> conv_bias(const ConvBiasOptions& options) {
  for (const double alpha : {options.alpha1, options.alpha2}) {
    require(std::abs(alpha) <= core::largest(DType::kF32), "An alpha is ", alpha,
            "; alpha1 and alpha2 must be finite in f32.");
  }
  const core::Conv conv{convolution(options), true, options.alpha1};
  return finish(single(LayerKind::kConvBias, options.in_channels, conv, options.conv_name),
                options.activation, options.residual, options.alpha2);
}

Network max_pool(const MaxPoolOptions& options) {
  const bool has_stride = options.stride.h != 0 || options.stride.w != 0;
  const Geometry g = window(options.kernel, has_stride ? options.stride : options.kernel, options.padding);
  require(g.r * g.s <= 256, "The pooling window is ", g.r, "x", g.s, "; it may have at most 256 elements.");
  require(std::max(g.pad_top, g.pad_bottom) <= g.r / 2 && std::max(g.pad_left, g.pad_right) <= g.s / 2,
          "The padding of a ", g.r, "x", g.s, " pooling window may be at most half of it.");
  return single(LayerKind::kMaxPool, in_range(options.channels, 0, kMaxChannels, "channels"),
                core::PoolMax{g});
}

Network linear(const LinearOptions& options) {
  const Geometry g{.c = channels(options.in_features, "in_features"),
                   .k = channels(options.out_features, "out_features")};
  require_filter_size(g);
  return single(LayerKind::kLinear, g.c, core::Conv{.window = g, .bias = options.bias, .linear = true});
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

Layer::Layer(std::shared_ptr<const Network> network) : network_(std::move(network)) {}

Network& Layer::own_network() {
  // The copy of the pointer orders this after what another thread did before it let go of its own.
  if (std::shared_ptr(network_).use_count() > 2) network_ = std::make_shared<Network>(*network_);
  return const_cast<Network&>(*network_);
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
        const std::int64_t width = channels(options.width, "width");
        const std::int64_t out = options.out_channels == 0 ? 4 * width : options.out_channels;
        return block(LayerKind::kBottleneck, options,
                     {{width, false, false}, {width, true, true}, {out, false, false}});
      }()) {}

BatchNorm::BatchNorm(const BatchNormOptions& options)
    : Layer(finish(
          single(LayerKind::kBatchNorm, options.channels,
                 core::BatchNormalize{channels(options.channels, "channels"), checked(options.bn)}, "bn"),
          options.activation, options.residual)) {}

ConvBias::ConvBias(const ConvBiasOptions& options) : Layer(conv_bias(options)) {}

Bias::Bias(const BiasOptions& options)
    : Layer(finish(
          single(LayerKind::kBias, options.channels, core::AddBias{channels(options.channels, "channels")}),
          options.activation)) {}

LayerNorm::LayerNorm(const LayerNormOptions& options)
    : Layer(finish(single(LayerKind::kLayerNorm, options.channels,
                          core::LayerNormalize{channels(options.channels, "channels"),
                                               checked({.mode = options.mode, .eps = options.eps})}))) {}

MaxPool::MaxPool(const MaxPoolOptions& options) : Layer(finish(max_pool(options))) {}

GlobalAvgPool::GlobalAvgPool(const GlobalAvgPoolOptions& options)
    : Layer(finish(single(LayerKind::kAvgPool, in_range(options.channels, 0, kMaxChannels, "channels"),
                          core::PoolGlobal{}))) {}

Linear::Linear(const LinearOptions& options) : Layer(finish(linear(options))) {}

Sequential::Sequential() : Layer(std::make_shared<Network>()) {}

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
  const Network& from = conv_bn.network();
  require(from.is(LayerKind::kConvBn),
          "Only a ConvBn can be folded. Blocks and sequences fuse their own frozen batch norms.");
  const Block& block = from.blocks().front();
  const Conv conv{from.all<Conv>(block).front().window, true};
  return Layer(finish(single(LayerKind::kConvBias, from.in_channels(), conv, from.nodes(block).front().name),
                      from.all<Relu>(block).empty() ? Activation::kNone : Activation::kRelu,
                      from.has_residual()));
}

}  // namespace twinfuse
