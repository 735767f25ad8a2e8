// The public layer classes: options are validated here and become a LayerSpec.
#include "twinfuse/layer.hpp"

#include <algorithm>
#include <set>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "network/layer_spec.hpp"

namespace twinfuse {
namespace {

using core::Geometry;
using core::LayerKind;
using core::LayerSpec;
using core::require;
using core::Unit;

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

Unit unit(const ConvBnOptions& options) {
  require(!options.conv_name.empty() && !options.bn_name.empty() && options.conv_name != options.bn_name,
          "The options conv_name and bn_name must be different and not empty.");
  return {options.conv_name, options.bn_name, convolution(options), checked(options.bn), options.bias};
}

struct Stage {
  std::int64_t channels;
  bool shaped;  // By the block's kernel, padding, dilation and groups; otherwise it is 1x1.
  bool strided;
};

// Of BasicBlockOptions or BottleneckOptions.
template <class Options>
LayerSpec block(LayerKind kind, const Options& options, std::initializer_list<Stage> stages) {
  const Geometry filter = window(options.kernel, options.stride, 0, options.dilation);
  const int down = filter.dilation_h * (filter.r - 1), across = filter.dilation_w * (filter.s - 1);
  const Padding padding =
      options.padding.value_or(Padding(down / 2, down - down / 2, across / 2, across - across / 2));
  LayerSpec spec{.kind = kind, .in_channels = options.in_channels, .relu = true};
  std::int64_t width = options.in_channels;
  for (const Stage& stage : stages) {
    const std::string number = std::to_string(spec.units.size() + 1);
    spec.units.push_back(unit({.in_channels = width,
                               .out_channels = stage.channels,
                               .kernel = stage.shaped ? options.kernel : 1,
                               .stride = stage.strided ? options.stride : 1,
                               .padding = stage.shaped ? padding : 0,
                               .dilation = stage.shaped ? options.dilation : 1,
                               .groups = stage.shaped ? options.groups : 1,
                               .bias = options.bias,
                               .bn = options.bn,
                               .conv_name = "conv" + number,
                               .bn_name = "bn" + number}));
    width = stage.channels;
  }
  spec.identity = filter.stride_h == 1 && filter.stride_w == 1 && width == options.in_channels;
  if (!spec.identity) {
    spec.projection = unit({.in_channels = options.in_channels,
                            .out_channels = width,
                            .stride = options.stride,
                            .bias = options.bias,
                            .bn = options.bn,
                            .conv_name = "downsample.0",
                            .bn_name = "downsample.1"});
  }
  return spec;
}

LayerSpec conv_bias(const ConvBiasOptions& options) {
  for (const double alpha : {options.alpha1, options.alpha2}) {
    require(std::abs(alpha) <= core::largest(DType::kF32), "An alpha is ", alpha,
            "; alpha1 and alpha2 must be finite in f32.");
  }
  return {.kind = LayerKind::kConvBias,
          .in_channels = options.in_channels,
          .residual = options.residual,
          .relu = options.activation == Activation::kRelu,
          .window = convolution(options),
          .bias = true,
          .conv_name = options.conv_name,
          .alpha1 = options.alpha1,
          .alpha2 = options.alpha2};
}

LayerSpec max_pool(const MaxPoolOptions& options) {
  const bool has_stride = options.stride.h != 0 || options.stride.w != 0;
  const Geometry g = window(options.kernel, has_stride ? options.stride : options.kernel, options.padding);
  require(g.r * g.s <= 256, "The pooling window is ", g.r, "x", g.s, "; it may have at most 256 elements.");
  require(std::max(g.pad_top, g.pad_bottom) <= g.r / 2 && std::max(g.pad_left, g.pad_right) <= g.s / 2,
          "The padding of a ", g.r, "x", g.s, " pooling window may be at most half of it.");
  return {.kind = LayerKind::kMaxPool,
          .in_channels = in_range(options.channels, 0, kMaxChannels, "channels"),
          .window = g};
}

LayerSpec linear(const LinearOptions& options) {
  const Geometry g{.c = channels(options.in_features, "in_features"),
                   .k = channels(options.out_features, "out_features")};
  require_filter_size(g);
  return {.kind = LayerKind::kLinear, .in_channels = g.c, .window = g, .bias = options.bias};
}

std::shared_ptr<const LayerSpec> share(LayerSpec spec) {
  return std::make_shared<LayerSpec>(std::move(spec));
}

// Returns how many norms it changed.
int set_mode(LayerSpec& spec, const std::string& path, Mode mode, std::string_view wanted) {
  int changed = 0;
  const auto visit = [&](Unit& each) {
    if (!core::at_or_below(core::join_path(path, each.bn_name), wanted)) return;
    each.bn.mode = mode;
    ++changed;
  };
  std::ranges::for_each(spec.units, visit);
  if (spec.projection) visit(*spec.projection);
  if (spec.kind == LayerKind::kLayerNorm && core::at_or_below(path, wanted)) {
    spec.norm.mode = mode;
    ++changed;
  }
  for (LayerSpec& member : spec.members) {
    changed += set_mode(member, core::join_path(path, member.name), mode, wanted);
  }
  return changed;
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

Layer::Layer(std::shared_ptr<const LayerSpec> spec) : spec_(std::move(spec)) {}

std::vector<ParameterInfo> Layer::parameters() const { return core::parameters(*spec_); }

std::int64_t Layer::in_channels() const { return spec_->in_channels; }

Layer Layer::with_mode(Mode mode, std::string_view path) const {
  LayerSpec copy = *spec_;
  const int changed = set_mode(copy, "", mode, path);
  require(changed > 0 || path.empty(), "The layer has no norm at or below '", path, "'.");
  return Layer(share(std::move(copy)));
}

ConvBn::ConvBn(const ConvBnOptions& options)
    : Layer(share({.kind = LayerKind::kConvBn,
                   .in_channels = options.in_channels,
                   .units = {unit(options)},
                   .residual = options.residual,
                   .relu = options.activation == Activation::kRelu})) {}

BasicBlock::BasicBlock(const BasicBlockOptions& options)
    : Layer([&] {
        const std::int64_t out = options.out_channels == 0 ? options.in_channels : options.out_channels;
        return share(block(LayerKind::kBasic, options, {{out, true, true}, {out, true, false}}));
      }()) {}

Bottleneck::Bottleneck(const BottleneckOptions& options)
    : Layer([&] {
        const std::int64_t width = channels(options.width, "width");
        const std::int64_t out = options.out_channels == 0 ? 4 * width : options.out_channels;
        return share(block(LayerKind::kBottleneck, options,
                           {{width, false, false}, {width, true, true}, {out, false, false}}));
      }()) {}

BatchNorm::BatchNorm(const BatchNormOptions& options)
    : Layer([&] {
        const std::int64_t count = channels(options.channels, "channels");
        const Unit alone{"", "bn", {.c = count, .k = count}, checked(options.bn)};
        return share({.kind = LayerKind::kBatchNorm,
                      .in_channels = count,
                      .units = {alone},
                      .residual = options.residual,
                      .relu = options.activation == Activation::kRelu});
      }()) {}

ConvBias::ConvBias(const ConvBiasOptions& options) : Layer(share(conv_bias(options))) {}

Bias::Bias(const BiasOptions& options)
    : Layer(share({.kind = LayerKind::kBias,
                   .in_channels = channels(options.channels, "channels"),
                   .relu = options.activation == Activation::kRelu,
                   .window = {.c = options.channels, .k = options.channels},
                   .bias = true})) {}

LayerNorm::LayerNorm(const LayerNormOptions& options)
    : Layer(share({.kind = LayerKind::kLayerNorm,
                   .in_channels = channels(options.channels, "channels"),
                   .norm = checked({.mode = options.mode, .eps = options.eps})})) {}

MaxPool::MaxPool(const MaxPoolOptions& options) : Layer(share(max_pool(options))) {}

GlobalAvgPool::GlobalAvgPool(const GlobalAvgPoolOptions& options)
    : Layer(share({.kind = LayerKind::kAvgPool,
                   .in_channels = in_range(options.channels, 0, kMaxChannels, "channels")})) {}

Linear::Linear(const LinearOptions& options) : Layer(share(linear(options))) {}

Sequential::Sequential() : Layer(share({})) {}

Sequential& Sequential::add(const Layer& layer) { return add(std::to_string(spec().members.size()), layer); }

Sequential& Sequential::add(std::string name, const Layer& layer) {
  require(!layer.spec().residual, "The member '", name,
          "' takes a residual, which a sequence cannot pass to it. Use a block, or plan the layer alone.");
  LayerSpec grown = spec();
  grown.members.push_back(layer.spec());
  grown.members.back().name = std::move(name);
  // Pooling keeps the channel count, so the first member that names one decides.
  if (grown.in_channels == 0) grown.in_channels = layer.in_channels();
  std::set<std::string> names;
  for (const ParameterInfo& parameter : core::parameters(grown)) {
    require(names.insert(parameter.name).second, "Two members of the sequence have a parameter named '",
            parameter.name, "'. Give them different names.");
  }
  Layer::operator=(Layer(share(std::move(grown))));
  return *this;
}

}  // namespace twinfuse
