// Spec text, both ways. docs/commands.md lists the kinds and keys.
#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "base/quote.hpp"
#include "base/text.hpp"
#include "network/shapes.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse {
namespace {

using core::Geometry;
using core::LayerKind;
using core::Network;
using core::quote;
using core::require;
using core::shortest;
using core::text;
using Words = std::vector<std::string>;

// The length leaves room for to_string to spell out every key of every layer.
constexpr std::size_t kMaxLayers = 1024, kMaxSpecBytes = 256 * kMaxLayers;

// These names, and the keys below, are in the order of LayerKind.
const Words& kind_names() {
  static const Words names{"convbn",  "basic",  "bottleneck", "batchnorm", "maxpool",
                           "avgpool", "linear", "convbias",   "bias",      "layernorm"};
  return names;
}

constexpr std::array kOwnKeys{" k r s stride pad dilation groups bias act residual mode eps momentum",
                              " k r s stride pad dilation groups bias mode eps momentum",
                              " width k r s stride pad dilation groups bias mode eps momentum",
                              " act residual mode eps momentum",
                              " r s stride pad",
                              "",
                              " k bias",
                              " k r s stride pad dilation groups act residual alpha1 alpha2",
                              " act",
                              " mode eps"};
static_assert(kOwnKeys.size() == static_cast<std::size_t>(LayerKind::kLayerNorm) + 1);

const Words& mode_names() {
  static const Words names{"train", "frozen", "eval"};
  return names;
}

std::string join(const Words& words, std::string_view separator) {
  std::string out;
  for (const std::string& word : words) out.append(out.empty() ? "" : separator).append(word);
  return out;
}

std::size_t leading_space(std::string_view rest) {
  // After ASCII's: a shell's line continuation, the no-break, narrow, thin and zero-width spaces, and a BOM.
  for (const std::string_view space : {" ", "\t", "\n", "\r", "\f", "\v", "\\\n", "\\\r", "\u00a0", "\u202f",
                                       "\u2009", "\u200b", "\ufeff"}) {
    if (rest.starts_with(space)) return space.size();
  }
  return 0;
}

// The lower-case words of each member. '=' and ',' are words of their own.
std::vector<Words> split(std::string_view rest) {
  std::vector<Words> members(1);
  bool in_word = false;
  while (!rest.empty()) {
    const std::size_t space = leading_space(rest);
    const char letter = rest.front();
    const bool mark = letter == '=' || letter == ',';
    if (letter == ';') {
      members.emplace_back();
    } else if (space == 0) {
      if (mark || !in_word) members.back().emplace_back();
      members.back().back() +=
          letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    }
    in_word = space == 0 && !mark && letter != ';';
    rest.remove_prefix(std::max<std::size_t>(space, 1));
  }
  std::erase(members, Words{});
  return members;
}

// One member's kind and its key=value pairs.
class Fields {
 public:
  explicit Fields(const Words& words) : name_(words.front()) {
    const auto known = std::ranges::find(kind_names(), name_);
    require(known != kind_names().end(), "The layer kind ", quote(name_),
            " is unknown; a spec starts with one of ", join(kind_names(), ", "), ".");
    kind_ = static_cast<LayerKind>(known - kind_names().begin());
    const Words keys = split(text("n c h w", kOwnKeys[known - kind_names().begin()], " dtype tf32")).front();
    const auto is = [&](std::size_t i, std::string_view word) {
      return i < words.size() && words[i] == word;
    };
    const auto is_value = [&](std::size_t i) { return i < words.size() && !is(i, ",") && !is(i + 1, "="); };
    for (std::size_t i = 1; i < words.size();) {
      const std::string& key = words[i];
      require(is(i + 1, "="), "Expected key=value at ", quote(key), " in the spec",
              std::ranges::count(kind_names(), key) > 0 ? "; put a ';' between layers." : ".");
      require(std::ranges::count(keys, key) > 0, "The key ", quote(key), " is unknown for ", name_,
              ", which takes ", join(keys, ", "), ".");
      require(!has(key), "The key ", key, " is given twice.");
      for (i += 2; is_value(i);) {
        values_[key].push_back(words[i++]);
        if (!is(i, ",")) break;
        ++i;
      }
      require(has(key), "The key ", key, " has no value.");
    }
  }

  LayerKind kind() const { return kind_; }
  bool has(const std::string& key) const { return values_.contains(key); }

  // `counts` are the lengths that the list may have, and `form` says so in words.
  const Words& list(const std::string& key, std::initializer_list<std::size_t> counts,
                    std::string_view form) const {
    require(has(key), "The key ", key, " is missing; ", name_, " needs it.");
    const Words& words = values_.at(key);
    require(std::ranges::count(counts, words.size()) > 0, "The key ", key, " is ", quote(join(words, ",")),
            "; for ", name_, " it takes ", form, ".");
    return words;
  }
  const std::string& word(const std::string& key) const { return list(key, {1}, "one value").front(); }

  // Without a fallback the key is required.
  template <class T = std::int64_t>
  T number(const std::string& key, std::optional<std::type_identity_t<T>> fallback = {}) const {
    return fallback && !has(key) ? *fallback : to_number<T>(key, word(key));
  }

  Size2 pair(const std::string& key) const {
    if (!has(key)) return 1;
    const Words& words = list(key, {1, 2}, "one value, or height,width");
    const Size2 size(to_number<int>(key, words.front()), to_number<int>(key, words.back()));
    require(size.h != 0 || size.w != 0, "The ", key,
            " is 0; it must be at least 1.");  // MaxPool would take it.
    return size;
  }

  Padding padding() const {
    if (!has("pad")) return 0;
    const Words& words = list("pad", {1, 2, 4}, "one value, height,width or top,bottom,left,right");
    const auto side = [&](std::size_t i) { return to_number<int>("pad", words[i * words.size() / 4]); };
    return {side(0), side(1), side(2), side(3)};
  }

  bool flag(const std::string& key, bool fallback) const {
    return has(key) ? position(key, word(key), {"0", "1", "false", "true"}) % 2 == 1 : fallback;
  }

  static std::ptrdiff_t position(const std::string& key, const std::string& word, const Words& choices) {
    const auto found = std::ranges::find(choices, word);
    require(found != choices.end(), "The key ", key, " is ", quote(word), "; use one of ",
            join(choices, ", "), ".");
    return found - choices.begin();
  }

 private:
  template <class T>
  static T to_number(const std::string& key, const std::string& word) {
    T value{};
    const char* end = word.data() + word.size();
    const std::from_chars_result result = std::from_chars(word.data(), end, value);
    require(result.ptr == end, "The key ", key, " is ", quote(word), ", which is not a ",
            std::is_integral_v<T> ? "whole number." : "number.");
    require(result.ec == std::errc{}, "The key ", key, " is ", quote(word), ", which is out of range.");
    const int least = key == "n" || key == "pad" ? 0 : 1;
    require(!std::is_integral_v<T> || value >= least, "The key ", key, " is ", value,
            "; it must be at least ", least, ".");
    return value;
  }

  std::string name_;
  LayerKind kind_;
  std::map<std::string, Words> values_;
};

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

Layer make_layer(const Fields& f, std::int64_t c) {
  const BnOptions bn{.eps = f.number<double>("eps", BnOptions{}.eps),
                     .momentum = f.number<double>("momentum", BnOptions{}.momentum)};
  const bool relu = f.has("act") && Fields::position("act", f.word("act"), {"none", "relu"}) == 1;
  const Activation activation = relu ? Activation::kRelu : Activation::kNone;
  const bool residual = f.flag("residual", false);
  const auto kernel = [&] { return Size2(f.number<int>("r"), f.number<int>("s", f.number<int>("r"))); };
  switch (f.kind()) {
    case LayerKind::kConvBn:
      return ConvBn(with_conv_keys(ConvBnOptions{.in_channels = c,
                                                 .bias = f.flag("bias", false),
                                                 .activation = activation,
                                                 .residual = residual,
                                                 .bn = bn},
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
                                                     .alpha2 = f.number<double>("alpha2", 1)},
                                     f));
    case LayerKind::kBias:
      return Bias({.channels = c, .activation = activation});
    case LayerKind::kLayerNorm:
      return LayerNorm({.channels = c, .eps = bn.eps});
    case LayerKind::kBatchNorm:
      return BatchNorm({.channels = c, .activation = activation, .residual = residual, .bn = bn});
    case LayerKind::kMaxPool:
      return MaxPool({.channels = c, .kernel = kernel(), .stride = f.pair("stride"), .padding = f.padding()});
    case LayerKind::kAvgPool:
      return GlobalAvgPool({.channels = c});
    case LayerKind::kLinear:
      break;
  }
  return Linear({.in_features = c, .out_features = f.number("k"), .bias = f.flag("bias", true)});
}

// In the order of a list of modes.
std::vector<core::Node> norms(const Network& network, const core::Block& block) {
  std::vector<core::Node> found;
  std::ranges::copy_if(network.nodes(block), std::back_inserter(found),
                       [](const core::Node& node) { return node.norm_options() != nullptr; });
  return found;
}

Layer with_modes(Layer layer, const Fields& f) {
  if (!f.has("mode")) return layer;
  const std::vector<core::Node> all = norms(layer.network(), layer.network().blocks().front());
  const Words& words = f.list("mode", {1, all.size()},
                              f.kind() == LayerKind::kLayerNorm
                                  ? "one value"
                                  : text("one value, or one for each batch norm (", all.size(), " here)"));
  for (std::size_t i = 0; i < all.size(); ++i) {
    const auto mode = static_cast<Mode>(Fields::position("mode", words[i % words.size()], mode_names()));
    layer = layer.with_mode(mode, all[i].name);
  }
  return layer;
}

// Reads members one at a time, carrying the shape from each to the next.
class MemberReader {
 public:
  Layer read(const Fields& f) {
    if (f.has("dtype")) settle(dtype_, parse_dtype(f.word("dtype")), "dtype");
    if (f.has("tf32")) settle(tf32_, f.flag("tf32", true), "tf32");
    const bool first = shape_.empty();
    if (first) {
      const bool rows = f.kind() == LayerKind::kLinear || f.kind() == LayerKind::kLayerNorm;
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
    Layer layer = with_modes(make_layer(f, shape_[3]), f);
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

std::string window_text(const Geometry& g) {
  const auto pair = [](int h, int w) { return h == w ? text(h) : text(h, ",", w); };
  const bool even = g.pad_top == g.pad_bottom && g.pad_left == g.pad_right;
  return text(" r=", g.r, g.s == g.r ? "" : text(" s=", g.s), " stride=", pair(g.stride_h, g.stride_w),
              " pad=",
              even ? pair(g.pad_top, g.pad_left)
                   : text(g.pad_top, ",", g.pad_bottom, ",", g.pad_left, ",", g.pad_right),
              g.dilation_h == 1 && g.dilation_w == 1 ? "" : " dilation=" + pair(g.dilation_h, g.dilation_w),
              g.groups == 1 ? "" : text(" groups=", g.groups));
}

std::string norm_text(const std::vector<core::Node>& norms) {
  if (norms.empty()) return "";
  Words modes;
  for (const core::Node& node : norms)
    modes.push_back(mode_names().at(static_cast<std::size_t>(node.norm_options()->mode)));
  if (modes == Words(modes.size(), modes.front())) modes.resize(1);
  const BnOptions& bn = *norms.front().norm_options();
  return text(modes == Words{"train"} ? "" : " mode=" + join(modes, ","),
              bn.eps == BnOptions{}.eps ? "" : " eps=" + shortest(bn.eps),
              bn.momentum == BnOptions{}.momentum ? "" : " momentum=" + shortest(bn.momentum));
}

// All but the input's and the norms'.
std::string own_keys_text(const Network& network, const core::Block& block) {
  const std::vector<core::Conv> convs = network.all<core::Conv>(block);
  const std::vector<core::Add> adds = network.all<core::Add>(block);
  std::string tail = text(network.all<core::Relu>(block).empty() ? " act=none" : " act=relu",
                          network.has_residual() ? " residual=1" : "");
  const auto conv = [&](std::size_t i) -> const Geometry& { return convs[i].window; };
  const char* bias = !convs.empty() && convs.front().bias ? " bias=1" : "";
  // A block's usual 3x3 shows its stride alone.
  const auto block_window = [&](const Geometry& g) {
    const std::string all = window_text(g), stride = text(" stride=", g.stride_h);
    return (all == " r=3" + stride + " pad=1" ? stride : all) + bias;
  };
  const auto factor = [](const char* key, double value) { return value == 1 ? "" : key + shortest(value); };
  switch (block.kind) {
    case LayerKind::kConvBn:
      return text(" k=", conv(0).k, window_text(conv(0)), bias, tail);
    case LayerKind::kBasic:
      return text(" k=", conv(1).k, block_window(conv(0)));
    case LayerKind::kBottleneck:
      return text(" width=", conv(0).k, " k=", conv(2).k, block_window(conv(1)));
    case LayerKind::kBatchNorm:
    case LayerKind::kBias:
      return tail;
    case LayerKind::kMaxPool:
      return window_text(network.all<core::PoolMax>(block).front().window);
    case LayerKind::kLinear:
      return text(" k=", conv(0).k, convs.front().bias ? "" : " bias=0");
    case LayerKind::kConvBias:
      return text(" k=", conv(0).k, window_text(conv(0)), tail, factor(" alpha1=", convs.front().alpha),
                  factor(" alpha2=", adds.empty() ? 1 : adds.front().alpha));
    case LayerKind::kAvgPool:
    case LayerKind::kLayerNorm:
      break;
  }
  return "";
}

}  // namespace

Spec parse_spec(std::string_view text) {
  require(text.size() <= kMaxSpecBytes, "The spec has ", text.size(), " bytes, over the limit of ",
          kMaxSpecBytes, ".");
  const std::vector<Words> members = split(text);
  require(members.size() <= kMaxLayers, "The spec has ", members.size(), " layers, over the limit of ",
          kMaxLayers, ".");
  require(!members.empty(), "The spec is empty; write one such as 'basic n=8 c=64 h=28 w=28'.");
  MemberReader reader;
  if (members.size() == 1) return reader.finish(reader.read(Fields(members.front())));
  Sequential sequence;
  for (std::size_t i = 0; i < members.size(); ++i) {
    try {
      sequence.add(reader.read(Fields(members[i])));
    } catch (const Error& error) {
      core::fail(error.code(), "In member ", i, " of the sequence, counting from 0: ", error.what());
    }
  }
  return reader.finish(sequence);
}

std::string to_string(const Spec& spec) {
  const InputShape& in = spec.input;
  Words members;
  const Network& network = spec.layer.network();
  for (const core::Block& block : network.blocks()) {
    const std::string& kind = kind_names()[static_cast<std::size_t>(block.kind)];
    const std::string own = own_keys_text(network, block) + norm_text(norms(network, block));
    members.push_back(members.empty()
                          ? text(kind, " n=", in.n, " c=", spec.layer.in_channels(), " h=", in.h, " w=", in.w,
                                 own, " dtype=", to_string(in.dtype), spec.tf32 ? "" : " tf32=0")
                          : kind + own);
  }
  return join(members, "; ");
}

}  // namespace twinfuse
