// The public Network: each method validates its options, and adds one node.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "base/quote.hpp"
#include "base/text.hpp"
#include "network/terminals.hpp"
#include "network/validated.hpp"
#include "twinfuse/network.hpp"

namespace twinfuse {

// One node on its way. Errors name it.
class Network::Builder {
 public:
  Builder(Network& network, const char* word, const std::string& name = {})
      : owner_(network),
        name_(name),
        label_(name.empty() ? core::text(word, "@", network.network().last() + 1) : name) {}

  static core::NodeId node_of(const core::Network& network, Value value) {
    const bool own =
        value.node >= 0 && value.node <= network.last() && network.nodes()[value.node].stamp == value.stamp;
    core::require(own, value.stamp == 0 ? "A value was never set." : "A value belongs to another network.");
    return value.node;
  }

  static Value value_of(const core::Network& network, core::NodeId node) {
    return {node, network.nodes()[node].stamp};
  }

  template <class Work>
  auto naming(const Work& work) const {
    try {
      return work();
    } catch (const Error& error) {
      core::fail(error.code(), "In the node ", core::quote(label_), ": ", error.what());
    }
  }

  void require_node_name(const std::string& name) const {
    require_spelling(name);
    core::require(name != "x" && network().named(name) == core::kNoNode, "Another node has the name ",
                  core::quote(name), ". Give each its own.");
  }

  // Of an input, an output or a parameter.
  void require_tensor_name(const std::string& name) const {
    require_spelling(name);
    const bool reserved = std::set<std::string>{"x", "y", "z", "dx", "dy", "dz"}.contains(name) ||
                          name.starts_with(core::kGradientPrefix) || name.starts_with("updated.");
    core::require(!reserved, "The name ", core::quote(name),
                  " has another meaning in tensor files. Choose a different one.");
    core::require(!network().names_tensor(name), "Another input, output or parameter has the name ",
                  core::quote(name), ". Give each its own.");
  }

  void require_room(std::size_t nodes) const {
    core::require(network().last() + nodes <= core::kMostNodes, "A network may have at most ",
                  core::kMostNodes, " nodes.");
  }

  void require_names(const core::Primitive& primitive, const std::string& name) const {
    const std::vector<ParameterInfo> parameters =
        std::visit([](const auto& each) { return each.parameters(); }, primitive);
    const bool input = std::holds_alternative<core::Input>(primitive);
    if (!name.empty() || !parameters.empty() || input) require_node_name(name);
    if (input) require_tensor_name(name);
    for (const ParameterInfo& parameter : parameters)
      require_tensor_name(core::join_path(name, parameter.name));
  }

  // `make` takes the channels of the first input, and gives the primitive.
  template <class Make>
  Value add(const std::vector<Value>& inputs, const Make& make, const std::optional<Value>& like = {}) const {
    return naming([&] {
      std::vector<core::NodeId> nodes;
      nodes.reserve(inputs.size());
      for (const Value input : inputs) nodes.push_back(node_of(network(), input));
      const core::NodeId sized = like ? node_of(network(), *like) : core::kNoNode;
      const core::Primitive primitive = make(nodes.empty() ? 0 : network().nodes()[nodes.front()].channels);
      require_room(1);
      require_names(primitive, name_);
      const core::NodeId node = owner_.own_network().add(primitive, name_, nodes, sized);
      return value_of(network(), node);
    });
  }

  // For a primitive that has nothing to validate.
  Value add_plain(const std::vector<Value>& inputs, const core::Primitive& primitive) const {
    return add(inputs, [&](std::int64_t /*channels*/) { return primitive; });
  }

 private:
  const core::Network& network() const { return owner_.network(); }

  static void require_spelling(const std::string& name) {
    constexpr std::size_t kLongest = 200;
    constexpr std::string_view kLetters =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.@";
    core::require(!name.empty(), "It needs a name.");
    core::require(name.size() <= kLongest && name.find_first_not_of(kLetters) == std::string::npos &&
                      name.front() != '@',
                  "The name ", core::quote(name), " must be at most ", kLongest,
                  " letters, digits, '_', '-' and '.'.");
  }

  Network& owner_;
  std::string name_, label_;
};

namespace {

bool is(Size2 size, int both) { return size.h == both && size.w == both; }

core::Geometry filter_of(const ConvOptions& options, std::int64_t in_channels) {
  return core::filter_window(
      core::valid_window(options.kernel, options.stride, options.padding, options.dilation), in_channels,
      options.out_channels, options.groups);
}

constexpr std::int64_t kLongestSide = std::numeric_limits<int>::max();

}  // namespace

Network::Network(std::int64_t in_channels)
    : Layer(std::make_shared<core::Network>(core::LayerKind::kNetwork,
                                            core::channel_count(in_channels, "in_channels"))) {}

Network::Value Network::x() const { return Builder::value_of(network(), core::Network::kInput); }

std::int64_t Network::channels(Value value) const {
  return network().nodes()[Builder::node_of(network(), value)].channels;
}

void Network::require_free_name(const std::string& name) {
  const Builder builder(*this, "name", name);
  builder.naming([&] { builder.require_node_name(name); });
}

Network::Value Network::name(Value value, const std::string& name) {
  const Builder builder(*this, "name", name);
  builder.naming([&] {
    const core::NodeId node = Builder::node_of(network(), value);
    core::require(node != core::Network::kInput && network().nodes()[node].name.empty(), "It has the name ",
                  core::quote(network().label(node)), " already.");
    builder.require_node_name(name);
    own_network().rename(node, name);
  });
  return value;
}

Network::Value Network::input(const std::string& name, const InputOptions& options) {
  const auto make = [&](std::int64_t /*none*/) {
    return core::Input{core::in_range(options.channels, 0, core::kMaxChannels, "channels"),
                       core::sides_in_range(options.size, 0, kLongestSide, "size"),
                       core::sides_in_range(options.stride, 1, core::kMaxWindow, "stride"), options.gradient};
  };
  return Builder(*this, "input", name).add({}, make, options.like.value_or(x()));
}

void Network::output(Value value, const std::string& name) {
  const Builder builder(*this, "output", name);
  builder.naming([&] {
    const core::NodeId node = Builder::node_of(network(), value);
    const bool first = !network().declares_outputs();
    core::require(!first || name.empty() || name == "y", "The first output is y, and takes no other name.");
    core::require(network().outputs().size() < core::kMostNodes, "A network may have at most ",
                  core::kMostNodes, " outputs.");
    if (!first) builder.require_tensor_name(name);
    own_network().add_output({node, name});
  });
}

Network::Value Network::conv(const std::string& name, Value x, const ConvOptions& options) {
  return Builder(*this, "conv", name).add({x}, [&](std::int64_t channels) {
    core::require(is(options.output_padding, 0),
                  "The option output_padding is for a transposed convolution.");
    core::require(options.alpha == 1 || options.bias, "The option alpha needs a bias.");
    return core::Conv{filter_of(options, channels), options.bias, core::finite_alpha(options.alpha, "it")};
  });
}

Network::Value Network::conv_transpose(const std::string& name, Value x, const ConvOptions& options) {
  return Builder(*this, "convtranspose", name).add({x}, [&](std::int64_t channels) {
    core::require(options.alpha == 1, "A transposed convolution takes no alpha.");
    core::Geometry window = filter_of(options, channels);
    std::swap(window.c, window.k);
    core::in_range(options.output_padding.h, 0, window.stride_h - 1, "output_padding");
    core::in_range(options.output_padding.w, 0, window.stride_w - 1, "output_padding");
    return core::ConvTranspose{window, options.output_padding, options.bias};
  });
}

Network::Value Network::linear(const std::string& name, Value x, std::int64_t out_features, bool bias) {
  return Builder(*this, "linear", name).add({x}, [&](std::int64_t channels) {
    return core::linear_conv(channels, out_features, bias);
  });
}

Network::Value Network::batch_norm(const std::string& name, Value x, const NormOptions& options) {
  return Builder(*this, "batchnorm", name).add({x}, [&](std::int64_t channels) {
    return core::BatchNormalize{channels, core::valid_norm(options.bn), options.affine,
                                options.running_statistics};
  });
}

Network::Value Network::layer_norm(const std::string& name, Value x, double eps, Mode mode) {
  return Builder(*this, "layernorm", name).add({x}, [&](std::int64_t channels) {
    return core::LayerNormalize{channels, core::valid_norm({.mode = mode, .eps = eps})};
  });
}

Network::Value Network::bias(const std::string& name, Value x) {
  return Builder(*this, "bias", name).add({x}, [](std::int64_t channels) { return core::AddBias{channels}; });
}

Network::Value Network::scale(const std::string& name, Value x) {
  return Builder(*this, "scale", name).add({x}, [](std::int64_t channels) {
    return core::ScaleChannels{channels};
  });
}

// Of a layer class's nodes, only those with parameters have names of their own.
Network::Value Network::layer(const std::string& name, Value x, const Layer& layer) {
  const Builder builder(*this, "layer", name);
  return builder.naming([&] {
    const core::Network& member =
        layer.network();  // It may be this very network, so its nodes are copied first.
    core::require_whole(member);
    core::require(member.last() > 0 && core::terminals(member).size() == 2,
                  "The layer must have a node, one input and one output.");
    core::require(member.in_channels() == 0 || member.in_channels() == channels(x), "The layer takes ",
                  member.in_channels(), " channels, but its input has ", channels(x), ".");
    builder.require_room(member.last());
    const core::NodeId input = Builder::node_of(network(), x), shift = network().last();
    const auto moved = [&](core::NodeId node) {
      return node == core::Network::kInput ? input : node == core::kNoNode ? node : node + shift;
    };
    std::vector<core::Node> nodes(member.nodes().begin() + 1, member.nodes().end());
    std::set<std::string> names;
    for (core::NodeId id = 1; core::Node & node : nodes) {
      const bool named = !core::parameters(member, id).empty();
      node.name = named ? core::join_path(name, member.path(id)) : "";
      builder.require_names(node.primitive, node.name);
      core::require(!named || names.insert(node.name).second, "Two of the layer's nodes have the name ",
                    core::quote(node.name), ".");
      std::ranges::transform(node.inputs, node.inputs.begin(), moved);
      ++id;
    }
    for (const core::Node& node : nodes)
      own_network().add(node.primitive, node.name, node.inputs, moved(node.like));
    return Builder::value_of(network(), network().last());
  });
}

Network::Value Network::activation(Value x, Activation function, double slope) {
  const Builder builder(*this, "activation");
  const core::ActivationStage stage = builder.naming([&] {
    Builder::node_of(network(), x);
    return core::valid_activation(function, slope);
  });
  return stage.present() ? builder.add_plain({x}, core::Activate{stage}) : x;
}

Network::Value Network::add(Value first, Value second, double alpha) {
  return Builder(*this, "add").add({first, second}, [&](std::int64_t own) {
    core::require(own == channels(second), "It adds ", own, " and ", channels(second), " channels.");
    return core::Add{core::finite_alpha(alpha, "it")};
  });
}

Network::Value Network::multiply(Value x, Value factor) {
  return Builder(*this, "multiply").add_plain({x, factor}, core::Multiply{});
}

Network::Value Network::max_pool(Value x, const PoolOptions& options) {
  return Builder(*this, "maxpool").add({x}, [&](std::int64_t /*channels*/) {
    core::require(options.count_include_pad && options.divisor_override == 0,
                  "The options count_include_pad and divisor_override are for average pooling.");
    return core::PoolMax{
        core::max_pooling_window(options.kernel, options.stride, options.padding, options.dilation),
        options.ceil_mode};
  });
}

Network::Value Network::avg_pool(Value x, const PoolOptions& options) {
  return Builder(*this, "meanpool").add({x}, [&](std::int64_t /*channels*/) {
    core::require(is(options.dilation, 1), "The option dilation is for max pooling.");
    core::in_range(options.divisor_override, 0, kLongestSide, "divisor_override");
    const core::Geometry window = core::pooling_window(options.kernel, options.stride, options.padding);
    core::require(!(options.ceil_mode && options.count_include_pad && window.pads_unequally()),
                  "The options ceil_mode and count_include_pad together need equal padding on both sides. "
                  "Pad in a node of its own.");
    return core::PoolMean{window, options.ceil_mode, options.count_include_pad, options.divisor_override};
  });
}

Network::Value Network::global_avg_pool(Value x) {
  return Builder(*this, "avgpool").add_plain({x}, core::PoolGlobal{});
}

Network::Value Network::upsample(Value x, const UpsampleOptions& options) {
  const auto make = [&](std::int64_t /*channels*/) {
    const bool scales = !is(options.scale, 0), sized = !is(options.size, 0),
               nearest = options.mode == Interpolation::kNearest;
    core::require(std::ranges::count(std::array{scales, sized, options.like.has_value()}, true) == 1,
                  "Set one of the options scale, size and like.");
    core::require(nearest || options.mode == Interpolation::kBilinear,
                  "The option mode is no Interpolation.");
    core::require(!nearest || !options.align_corners, "The option align_corners is for bilinear upsampling.");
    using enum core::Resampling;
    return core::Upsample{nearest                 ? kNearest
                          : options.align_corners ? kBilinearCorners
                                                  : kBilinear,
                          scales ? core::sides_in_range(options.scale, 1, core::kMaxWindow, "scale") : 1,
                          sized ? core::sides_in_range(options.size, 1, kLongestSide, "size") : 0};
  };
  return Builder(*this, "upsample").add({x}, make, options.like);
}

Network::Value Network::pad(Value x, Padding padding) {
  return Builder(*this, "pad").add({x}, [&](std::int64_t /*channels*/) {
    return core::PadZeros{core::valid_window(1, 1, padding)};
  });
}

Network::Value Network::concat(const std::vector<Value>& parts) {
  return Builder(*this, "concat").add(parts, [&](std::int64_t /*first*/) {
    std::int64_t sum = 0;
    for (const Value part : parts) sum += channels(part);
    core::require(sum > 0 && sum <= core::kMaxChannels, "Its parts have ", sum,
                  " channels; they must have from 1 to ", core::kMaxChannels, ".");
    return core::Concat{};
  });
}

Network::Value Network::slice(Value x, std::int64_t first, std::int64_t count) {
  return Builder(*this, "slice").add({x}, [&](std::int64_t channels) {
    return core::SliceChannels{core::in_range(first, 0, channels - 1, "first"),
                               core::in_range(count, 1, channels - first, "count")};
  });
}

std::vector<Network::Value> Network::split(Value x, const std::vector<std::int64_t>& counts) {
  const Builder builder(*this, "slice");
  builder.naming([&] {
    std::int64_t sum = 0;
    for (const std::int64_t count : counts) sum += core::channel_count(count, "counts");
    core::require(sum == channels(x), "The counts add up to ", sum, ", but the value has ", channels(x),
                  " channels.");
    builder.require_room(counts.size());
  });
  std::vector<Value> parts;
  parts.reserve(counts.size());
  for (std::int64_t first = 0; const std::int64_t count : counts)
    parts.push_back(slice(x, std::exchange(first, first + count), count));
  return parts;
}

Network::Value Network::shuffle(Value x, std::int64_t groups) {
  return Builder(*this, "shuffle").add({x}, [&](std::int64_t channels) {
    core::require(groups > 0 && channels % groups == 0, "The option groups is ", groups,
                  "; it must divide the ", channels, " channels.");
    return core::ShuffleChannels{groups};
  });
}

}  // namespace twinfuse
