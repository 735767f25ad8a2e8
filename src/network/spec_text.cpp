// Spec text, both ways. docs/commands.md lists the kinds and keys.
#include <algorithm>
#include <array>

#include "base/quote.hpp"
#include "base/text.hpp"
#include "network/node_text.hpp"
#include "network/shapes.hpp"
#include "twinfuse/network.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse {
namespace {

using core::Fields;
using core::Geometry;
using core::LayerKind;
using core::quote;
using core::require;
using core::text;
using core::Words;

// The length leaves room for to_string to spell out every key of every layer or node.
constexpr std::size_t kMaxLayers = 1024, kMaxSpecBytes = std::size_t{256} * core::kMostNodes;

// These names, and the keys below, are in the order of LayerKind.
const Words& kind_names() {
  static const Words names{"convbn", "basic",    "bottleneck", "batchnorm", "maxpool", "avgpool",
                           "linear", "convbias", "bias",       "layernorm", "network"};
  return names;
}

constexpr std::array kOwnKeys{" k r s stride pad dilation groups bias act slope residual mode eps momentum",
                              " k r s stride pad dilation groups bias mode eps momentum",
                              " width k r s stride pad dilation groups bias mode eps momentum",
                              " act slope residual mode eps momentum",
                              " r s stride pad",
                              "",
                              " k bias",
                              " k r s stride pad dilation groups act slope residual alpha1 alpha2",
                              " act slope",
                              " mode eps",
                              ""};
static_assert(kOwnKeys.size() == static_cast<std::size_t>(LayerKind::kNetwork) + 1);

LayerKind kind_of(const Words& words) {
  const std::string name = core::lower_case(words.front());
  const auto known = std::ranges::find(kind_names(), name);
  require(known != kind_names().end(), "The layer kind ", quote(name),
          " is unknown; a spec starts with one of ", core::join_words(kind_names(), ", "), ".");
  return static_cast<LayerKind>(known - kind_names().begin());
}

// A layer's own words, and if it is a network, those of its nodes.
struct MemberWords {
  Words own;
  std::vector<Words> nodes = {};
};

std::vector<MemberWords> split_members(std::string_view text) {
  std::vector<MemberWords> members;
  bool in_network = false;
  for (Words& words : core::split_spec(text)) {
    const std::string kind = core::lower_case(words.front());
    if (!in_network) {
      members.push_back({std::move(words)});
      in_network = kind == "network";
    } else if (kind == "end" && words.size() == 1) {
      in_network = false;
    } else {
      members.back().nodes.push_back(std::move(words));
    }
  }
  return members;
}

template <class Options>
Options with_window_keys(Options options, const Fields& f, int r) {
  options.kernel = {r, f.number<int>("s", r)};
  options.stride = f.pair("stride");
  if (f.has("pad")) options.padding = f.padding();
  options.dilation = f.pair("dilation");
  options.groups = f.number("groups", 1);
  return options;
}

template <class Options>
Options with_conv_keys(Options options, const Fields& f) {
  options.out_channels = f.number("k");
  return with_window_keys(options, f, f.number<int>("r"));
}

template <class Options>
Options with_block_keys(Options options, const Fields& f) {
  options.out_channels = f.number("k", 0);
  options.bias = f.flag("bias", false);
  return with_window_keys(options, f, f.number<int>("r", 3));
}

Layer make_network(const std::vector<Words>& nodes, std::int64_t c) {
  twinfuse::Network network(c);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    try {
      network.node(core::join_words(nodes[i], " "));
    } catch (const Error& error) {
      core::fail(error.code(), "In entry ", i + 1, " after 'network': ", error.what());
    }
  }
  core::require_whole(network.network());
  return network;  // NOLINT(cppcoreguidelines-slicing): it loses nothing.
}

Layer make_layer(const MemberWords& words, const Fields& f, std::int64_t c) {
  const BnOptions bn = f.norm();
  const Activation activation = f.activation();
  const auto slope = f.number<double>("slope", kDefaultSlope);
  const bool residual = f.flag("residual", false);
  switch (kind_of(words.own)) {
    case LayerKind::kNetwork:
      return make_network(words.nodes, c);
    case LayerKind::kConvBn:
      return ConvBn(with_conv_keys(ConvBnOptions{.in_channels = c,
                                                 .bias = f.flag("bias", false),
                                                 .activation = activation,
                                                 .residual = residual,
                                                 .bn = bn,
                                                 .slope = slope},
                                   f));
    case LayerKind::kBasic:
      return BasicBlock(with_block_keys(BasicBlockOptions{.in_channels = c, .bn = bn}, f));
    case LayerKind::kBottleneck:
      return Bottleneck(
          with_block_keys(BottleneckOptions{.in_channels = c, .width = f.number("width"), .bn = bn}, f));
    case LayerKind::kConvBias:
      return ConvBias(with_conv_keys(ConvBiasOptions{.in_channels = c,
                                                     .activation = activation,
                                                     .residual = residual,
                                                     .alpha1 = f.number<double>("alpha1", 1),
                                                     .alpha2 = f.number<double>("alpha2", 1),
                                                     .slope = slope},
                                     f));
    case LayerKind::kBias:
      return Bias({.channels = c, .activation = activation, .slope = slope});
    case LayerKind::kLayerNorm:
      return LayerNorm({.channels = c, .eps = bn.eps});
    case LayerKind::kBatchNorm:
      return BatchNorm(
          {.channels = c, .activation = activation, .residual = residual, .bn = bn, .slope = slope});
    case LayerKind::kMaxPool:
      return MaxPool(
          {.channels = c, .kernel = f.kernel(), .stride = f.pair("stride"), .padding = f.padding()});
    case LayerKind::kAvgPool:
      return GlobalAvgPool({.channels = c});
    case LayerKind::kLinear:
      break;
  }
  return Linear({.in_features = c, .out_features = f.number("k"), .bias = f.flag("bias", true)});
}

// In the order of a list of modes.
std::vector<core::Node> norms(const core::Network& network, const core::Block& block) {
  std::vector<core::Node> found;
  std::ranges::copy_if(network.nodes(block), std::back_inserter(found),
                       [](const core::Node& node) { return node.norm_options() != nullptr; });
  return found;
}

Layer with_modes(Layer layer, const Fields& f) {
  if (!f.has("mode")) return layer;
  const std::vector<core::Node> all = norms(layer.network(), layer.network().blocks().front());
  const Words& words = f.list("mode", {1, all.size()},
                              layer.network().is(LayerKind::kLayerNorm)
                                  ? "one value"
                                  : text("one value, or one for each batch norm (", all.size(), " here)"));
  for (std::size_t i = 0; i < all.size(); ++i) {
    const auto mode = Fields::mode(words[i % words.size()]);
    layer = layer.with_mode(mode, all[i].name);
  }
  return layer;
}

// Reads members one at a time, carrying the shape from each to the next.
class MemberReader {
 public:
  Layer read(const MemberWords& words) {
    const LayerKind kind = kind_of(words.own);
    const Fields f(words.own, text("n c h w", kOwnKeys[static_cast<std::size_t>(kind)], " dtype tf32"),
                   kind_names());
    if (f.has("dtype")) settle(dtype_, parse_dtype(f.word("dtype")), "dtype");
    if (f.has("tf32")) settle(tf32_, f.flag("tf32", true), "tf32");
    const bool first = shape_.empty();
    if (first) {
      const bool rows = kind == LayerKind::kLinear || kind == LayerKind::kLayerNorm;
      const auto side = rows ? std::optional<std::int64_t>(1) : std::nullopt;
      shape_ = {f.number("n"), f.number("h", side), f.number("w", side), f.number("c")};
      input_ = {.n = shape_[0], .h = shape_[1], .w = shape_[2]};
    }
    for (std::size_t i = 0; i < shape_.size(); ++i) {
      const std::string key(1, "nhwc"[i]);
      const std::int64_t given = f.number(key, shape_[i]);
      require(given == shape_[i], "The key ", key, " is ", given, ", but the layer before gives ", key, "=",
              shape_[i], ".");
    }
    Layer layer = with_modes(make_layer(words, f, shape_[3]), f);
    shape_ = core::output_shape(layer.network(), first ? core::input_shape(layer.network(), input_) : shape_);
    return layer;
  }

  Spec finish(const Layer& layer) const {
    return {layer, {input_.n, input_.h, input_.w, dtype_.value_or(DType::kF32)}, tf32_.value_or(true)};
  }

 private:
  template <class T>
  static void settle(std::optional<T>& setting, T value, std::string_view key) {
    require(!setting || *setting == value, "The key ", key,
            " differs from an earlier layer's; a spec has one.");
    setting = value;
  }

  Shape shape_;
  InputShape input_;
  std::optional<DType> dtype_;
  std::optional<bool> tf32_;
};

// All but the input's and the norms'.
std::string own_keys_text(const core::Network& network, const core::Block& block) {
  const std::vector<core::Conv> convs = network.all<core::Conv>(block);
  const std::vector<core::Add> adds = network.all<core::Add>(block);
  const std::vector<core::Activate> activations = network.all<core::Activate>(block);
  std::string tail =
      text(core::activation_keys(activations.empty() ? core::ActivationStage{} : activations.front().stage),
           network.has_residual() ? " residual=1" : "");
  const auto conv = [&](std::size_t i) -> const Geometry& { return convs[i].window; };
  const char* bias = !convs.empty() && convs.front().bias ? " bias=1" : "";
  // A block's usual 3x3 shows its stride alone.
  const auto block_window = [&](const Geometry& g) {
    const std::string all = core::window_keys(g), stride = text(" stride=", g.stride_h);
    return (all == " r=3" + stride + " pad=1" ? stride : all) + bias;
  };
  switch (block.kind) {
    case LayerKind::kConvBn:
      return text(" k=", conv(0).k, core::window_keys(conv(0)), bias, tail);
    case LayerKind::kBasic:
      return text(" k=", conv(1).k, block_window(conv(0)));
    case LayerKind::kBottleneck:
      return text(" width=", conv(0).k, " k=", conv(2).k, block_window(conv(1)));
    case LayerKind::kBatchNorm:
    case LayerKind::kBias:
      return tail;
    case LayerKind::kMaxPool:
      return core::window_keys(network.all<core::PoolMax>(block).front().window);
    case LayerKind::kLinear:
      return text(" k=", conv(0).k, convs.front().bias ? "" : " bias=0");
    case LayerKind::kConvBias:
      return text(" k=", conv(0).k, core::window_keys(conv(0)), tail,
                  core::factor_key("alpha1", convs.front().alpha),
                  core::factor_key("alpha2", adds.empty() ? 1 : adds.front().alpha));
    case LayerKind::kAvgPool:
    case LayerKind::kLayerNorm:
    case LayerKind::kNetwork:
      break;
  }
  return "";
}

}  // namespace

Spec parse_spec(std::string_view text) {
  require(text.size() <= kMaxSpecBytes, "The spec has ", text.size(), " bytes, over the limit of ",
          kMaxSpecBytes, ".");
  const std::vector<MemberWords> members = split_members(text);
  require(members.size() <= kMaxLayers, "The spec has ", members.size(), " layers, over the limit of ",
          kMaxLayers, ".");
  require(!members.empty(), "The spec is empty; write one such as 'basic n=8 c=64 h=28 w=28'.");
  MemberReader reader;
  if (members.size() == 1) return reader.finish(reader.read(members.front()));
  Sequential sequence;
  for (std::size_t i = 0; i < members.size(); ++i) {
    try {
      sequence.add(reader.read(members[i]));
    } catch (const Error& error) {
      core::fail(error.code(), "In member ", i, " of the sequence, counting from 0: ", error.what());
    }
  }
  return reader.finish(sequence);
}

std::string to_string(const Spec& spec) {
  const InputShape& in = spec.input;
  Words members;
  const core::Network& network = spec.layer.network();
  for (const core::Block& block : network.blocks()) {
    const std::string& kind = kind_names()[static_cast<std::size_t>(block.kind)];
    const bool by_hand = block.kind == LayerKind::kNetwork;
    const std::string own =
        by_hand ? "" : own_keys_text(network, block) + core::norm_keys(norms(network, block));
    members.push_back(members.empty()
                          ? text(kind, " n=", in.n, " c=", spec.layer.in_channels(), " h=", in.h, " w=", in.w,
                                 own, " dtype=", to_string(in.dtype), spec.tf32 ? "" : " tf32=0")
                          : kind + own);
    if (!by_hand) continue;
    std::ranges::move(core::node_texts(network, block), std::back_inserter(members));
    if (&block != &network.blocks().back()) members.emplace_back("end");
  }
  return core::join_words(members, "; ");
}

}  // namespace twinfuse
