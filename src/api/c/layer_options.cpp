#include "api/c/layer_options.hpp"

#include <array>
#include <utility>

#include "api/c/boundary.hpp"
#include "network/spec_fields.hpp"

namespace twinfuse::c {
namespace {

using Options = twinfuse_layer_options;

constexpr Options kDefaults = TWINFUSE_LAYER_OPTIONS_INIT(0);

bool flag(std::int64_t value, const char* name) {
  core::require(value == 0 || value == 1, "The option ", name, " is ", value, "; it must be 0 or 1.");
  return value == 1;
}

// Fills a C++ options struct by the members that it has. Each option that is taken goes back to its default,
// so what is left over was set in vain.
class Reader {
 public:
  explicit Reader(const Options& options) : rest_(options) {}

  template <class Result>
  Result read() {
    Result to;
    if constexpr (requires { to.in_channels; }) to.in_channels = rest_.in_channels;
    if constexpr (requires { to.channels; }) to.channels = rest_.in_channels;
    if constexpr (requires { to.in_features; }) to.in_features = rest_.in_channels;
    if constexpr (requires { to.out_channels; }) to.out_channels = take(&Options::out_channels);
    if constexpr (requires { to.out_features; }) to.out_features = take(&Options::out_channels);
    if constexpr (requires { to.width; }) to.width = take(&Options::width);
    if constexpr (requires { to.kernel; }) read_window(to);
    if constexpr (requires { to.groups; }) to.groups = take(&Options::groups);
    if constexpr (requires { to.dilation; })
      to.dilation = std::make_from_tuple<Size2>(take_all(&Options::dilation));
    if constexpr (requires { to.bias; }) {
      if (const int bias = take(&Options::bias); bias != TWINFUSE_DEFAULT) to.bias = flag(bias, "bias");
    }
    if constexpr (requires { to.activation; }) {
      to.activation = activation();
      if (const double* slope = take(&Options::slope)) to.slope = *slope;
    }
    if constexpr (requires { to.residual; }) to.residual = flag(take(&Options::residual), "residual");
    if constexpr (requires { to.bn; }) to.bn = {mode(), take(&Options::eps), take(&Options::momentum)};
    if constexpr (requires { to.mode; }) to.mode = mode();
    if constexpr (requires { to.eps; }) to.eps = take(&Options::eps);
    if constexpr (requires { to.alpha1; }) to.alpha1 = take(&Options::alpha1);
    if constexpr (requires { to.alpha2; }) to.alpha2 = take(&Options::alpha2);
    if constexpr (requires { to.conv_name; }) to.conv_name = text_or(take(&Options::conv_name), "conv");
    if constexpr (requires { to.bn_name; }) to.bn_name = text_or(take(&Options::bn_name), "bn");
    require_nothing_left();
    return to;
  }

 private:
  template <class T>
  T take(T Options::*option) {
    return std::exchange(rest_.*option, kDefaults.*option);
  }

  template <std::size_t kCount>
  std::array<int, kCount> take_all(std::int32_t (Options::*option)[kCount]) {
    const auto values = std::to_array(rest_.*option);
    std::ranges::copy(kDefaults.*option, rest_.*option);
    return values;
  }

  template <class T>
  bool is_set(T Options::*option) const {
    if constexpr (std::is_array_v<T>) {
      return !std::ranges::equal(rest_.*option, kDefaults.*option);
    } else {
      return rest_.*option != kDefaults.*option;
    }
  }

  Activation activation() {
    const bool relu = flag(take(&Options::relu), "relu");
    const char* const name = take(&Options::activation);
    if (name == nullptr) return relu ? Activation::kRelu : Activation::kNone;
    core::require(!relu, "The options relu and activation are both set.");
    return core::Fields::activation_named("activation", name);
  }

  Mode mode() { return enumerator(take(&Options::mode), Mode::kEval, "mode"); }

  template <class Result>
  void read_window(Result& to) {
    if (is_set(&Options::kernel)) to.kernel = std::make_from_tuple<Size2>(take_all(&Options::kernel));
    if (is_set(&Options::padding)) to.padding = std::make_from_tuple<Padding>(take_all(&Options::padding));
    if (is_set(&Options::stride)) to.stride = std::make_from_tuple<Size2>(take_all(&Options::stride));
  }

  void require_nothing_left() const {
    const auto unset = [&](auto option, const char* name) {
      core::require(!is_set(option), "A layer of kind ", rest_.kind, " does not take the option ", name, ".");
    };
    unset(&Options::mode, "mode");
    unset(&Options::out_channels, "out_channels");
    unset(&Options::width, "width");
    unset(&Options::groups, "groups");
    unset(&Options::kernel, "kernel");
    unset(&Options::stride, "stride");
    unset(&Options::dilation, "dilation");
    unset(&Options::padding, "padding");
    unset(&Options::bias, "bias");
    unset(&Options::relu, "relu");
    unset(&Options::activation, "activation");
    unset(&Options::slope, "slope");
    unset(&Options::residual, "residual");
    unset(&Options::eps, "eps");
    unset(&Options::momentum, "momentum");
    unset(&Options::alpha1, "alpha1");
    unset(&Options::alpha2, "alpha2");
    unset(&Options::conv_name, "conv_name");
    unset(&Options::bn_name, "bn_name");
  }

  Options rest_;
};

}  // namespace

Layer make_layer(const Options& options) {
  Reader reader(options);
  switch (options.kind) {
    case TWINFUSE_CONV_BN:
      return ConvBn(reader.read<ConvBnOptions>());
    case TWINFUSE_BASIC_BLOCK:
      return BasicBlock(reader.read<BasicBlockOptions>());
    case TWINFUSE_BOTTLENECK:
      return Bottleneck(reader.read<BottleneckOptions>());
    case TWINFUSE_BATCH_NORM:
      return BatchNorm(reader.read<BatchNormOptions>());
    case TWINFUSE_CONV_BIAS:
      return ConvBias(reader.read<ConvBiasOptions>());
    case TWINFUSE_BIAS:
      return Bias(reader.read<BiasOptions>());
    case TWINFUSE_LAYER_NORM:
      return LayerNorm(reader.read<LayerNormOptions>());
    case TWINFUSE_MAX_POOL:
      return MaxPool(reader.read<MaxPoolOptions>());
    case TWINFUSE_GLOBAL_AVG_POOL:
      return GlobalAvgPool(reader.read<GlobalAvgPoolOptions>());
    case TWINFUSE_LINEAR:
      return Linear(reader.read<LinearOptions>());
    default:
      core::fail(ErrorCode::kInvalidArgument, "The value ", options.kind, " is not a kind of layer.");
  }
}

}  // namespace twinfuse::c
