// docs/networks.md lists the kinds and keys.
#include "network/node_text.hpp"

#include <algorithm>
#include <charconv>

#include "base/quote.hpp"
#include "base/text.hpp"
#include "twinfuse/network.hpp"

namespace twinfuse::core {
namespace {

using Builder = twinfuse::Network;

// One node's text, on its way into a network.
struct Entry {
  Builder& to;
  const Fields& f;
  std::string name;
  std::vector<NetworkValue> inputs;

  NetworkValue x() const { return inputs.front(); }

  // By its name, or as @ and its number.
  NetworkValue find(const std::string& word) const {
    const Network& network = to.network();
    NodeId node = word == "x" ? Network::kInput : network.named(word);
    const char* const end = word.data() + word.size();
    if (word.starts_with('@') && std::from_chars(word.data() + 1, end, node).ptr != end) node = kNoNode;
    require(node >= 0 && node <= network.last(), "No node before this one is ", quote(word), ".");
    return {node, network.nodes()[node].stamp};
  }

  std::optional<NetworkValue> like() const {
    return f.has("like") ? std::optional(find(f.word("like"))) : std::nullopt;
  }
  Mode mode() const { return f.has("mode") ? Fields::mode(f.word("mode")) : Mode::kTrain; }

  ConvOptions conv() const {
    return {f.number("k"),          f.kernel(),
            f.pair("stride"),       f.padding(),
            f.pair("dilation"),     f.number("groups", 1),
            f.flag("bias", false),  f.number<double>("alpha", 1),
            f.pair("output_pad", 0)};
  }

  PoolOptions pool() const {
    return {f.kernel(),
            f.pair("stride"),
            f.padding(),
            f.flag("ceil", false),
            f.pair("dilation"),
            f.flag("count_pad", true),
            f.number<int>("divisor", 0)};
  }
};

struct NodeKind {
  const char* keys;  // Besides name and in.
  int inputs;        // Negative for any number.
  bool takes_name;   // Or else it is named afterwards.
  NetworkValue (*add)(const Entry& e);
};

NetworkValue add_norm(const Entry& e) {
  const BnOptions bn = e.f.norm();
  return e.to.batch_norm(
      e.name, e.x(), {{e.mode(), bn.eps, bn.momentum}, e.f.flag("affine", true), e.f.flag("running", true)});
}

NetworkValue add_activation(const Entry& e) {
  require(e.f.word("act") != "none", "An activation node needs an act other than none.");
  return e.to.activation(e.x(), e.f.activation(), e.f.number<double>("slope", kDefaultSlope));
}

NetworkValue add_upsampling(const Entry& e) {
  const auto mode = static_cast<Interpolation>(
      e.f.has("method") ? Fields::position("method", e.f.word("method"), {"nearest", "bilinear"}) : 0);
  return e.to.upsample(
      e.x(), {e.f.pair("scale", 0), e.f.pair("size", 0), e.like(), mode, e.f.flag("corners", false)});
}

const std::map<std::string, NodeKind>& node_kinds() {
  using E = const Entry&;
  // clang-format off
  static const std::map<std::string, NodeKind> kinds{
      {"input", {"c like stride size gradient", 0, true, [](E e) {
        return e.to.input(e.name, {e.f.number("c", 0), e.like(), e.f.pair("stride"), e.f.pair("size", 0),
                                   e.f.flag("gradient", true)}); }}},
      {"output", {"", 1, true, [](E e) { e.to.output(e.x(), e.name); return e.x(); }}},
      {"conv", {"k r s stride pad dilation groups bias alpha", 1, true, [](E e) {
        return e.to.conv(e.name, e.x(), e.conv()); }}},
      {"convtranspose", {"k r s stride pad dilation groups bias output_pad", 1, true, [](E e) {
        return e.to.conv_transpose(e.name, e.x(), e.conv()); }}},
      {"linear", {"k bias", 1, true, [](E e) {
        return e.to.linear(e.name, e.x(), e.f.number("k"), e.f.flag("bias", true)); }}},
      {"batchnorm", {"mode eps momentum affine running", 1, true, add_norm}},
      {"layernorm", {"mode eps", 1, true, [](E e) {
        return e.to.layer_norm(e.name, e.x(), e.f.norm().eps, e.mode()); }}},
      {"bias", {"", 1, true, [](E e) { return e.to.bias(e.name, e.x()); }}},
      {"scale", {"", 1, true, [](E e) { return e.to.scale(e.name, e.x()); }}},
      {"activation", {"act slope", 1, false, add_activation}},
      {"add", {"alpha", 2, false, [](E e) { return e.to.add(e.x(), e.inputs[1], e.f.number<double>("alpha", 1)); }}},
      {"multiply", {"", 2, false, [](E e) { return e.to.multiply(e.x(), e.inputs[1]); }}},
      {"maxpool", {"r s stride pad dilation ceil", 1, false, [](E e) { return e.to.max_pool(e.x(), e.pool()); }}},
      {"meanpool", {"r s stride pad ceil count_pad divisor", 1, false, [](E e) {
        return e.to.avg_pool(e.x(), e.pool()); }}},
      {"avgpool", {"", 1, false, [](E e) { return e.to.global_avg_pool(e.x()); }}},
      {"upsample", {"scale size like method corners", 1, false, add_upsampling}},
      {"pad", {"pad", 1, false, [](E e) { return e.to.pad(e.x(), e.f.padding()); }}},
      {"concat", {"", -1, false, [](E e) { return e.to.concat(e.inputs); }}},
      {"slice", {"first k", 1, false, [](E e) {
        return e.to.slice(e.x(), e.f.number("first", 0), e.f.number("k")); }}},
      {"shuffle", {"groups", 1, false, [](E e) { return e.to.shuffle(e.x(), e.f.number("groups")); }}}};
  // clang-format on
  return kinds;
}

// The keys of each primitive, but for name, in and like.
struct OwnKeys {
  const Node& node;

  static const char* flag(bool shown, const char* key) { return shown ? key : ""; }
  static std::string pair(const char* key, Size2 size, int usual) {
    return size.h == usual && size.w == usual ? "" : key + pair_text(size);
  }

  std::string operator()(const Input& each) const {
    return text(each.channels > 0 ? text(" c=", each.channels) : "", pair(" stride=", each.stride, 1),
                pair(" size=", each.size, 0), flag(!each.gradient, " gradient=0"));
  }
  std::string operator()(const Conv& each) const {
    if (each.linear) return text(" k=", each.window.k, flag(!each.bias, " bias=0"));
    return text(" k=", each.window.k, window_keys(each.window), flag(each.bias, " bias=1"),
                factor_key("alpha", each.alpha));
  }
  std::string operator()(const ConvTranspose& each) const {
    return text(" k=", each.window.c, window_keys(each.window), flag(each.bias, " bias=1"),
                pair(" output_pad=", each.output_padding, 0));
  }
  std::string operator()(const BatchNormalize& each) const {
    return text(norm_keys({node}), flag(!each.affine, " affine=0"), flag(!each.running, " running=0"));
  }
  std::string operator()(const LayerNormalize& /*each*/) const { return norm_keys({node}); }
  std::string operator()(const Add& each) const { return factor_key("alpha", each.alpha); }
  std::string operator()(const Activate& each) const { return activation_keys(each.stage); }
  std::string operator()(const PoolMax& each) const {
    return window_keys(each.window) + flag(each.ceil_mode, " ceil=1");
  }
  std::string operator()(const PoolMean& each) const {
    return text(window_keys(each.window), flag(each.ceil_mode, " ceil=1"),
                flag(!each.counts_padding, " count_pad=0"),
                each.divisor > 0 ? text(" divisor=", each.divisor) : "");
  }
  std::string operator()(const Upsample& each) const {
    return text(node.like == kNoNode && each.size.h == 0 ? " scale=" + pair_text(each.scale)
                                                         : pair(" size=", each.size, 0),
                flag(each.method != Resampling::kNearest, " method=bilinear"),
                flag(each.method == Resampling::kBilinearCorners, " corners=1"));
  }
  std::string operator()(const PadZeros& each) const { return padding_keys(each.window); }
  std::string operator()(const SliceChannels& each) const {
    return text(" first=", each.first, " k=", each.count);
  }
  std::string operator()(const ShuffleChannels& each) const { return text(" groups=", each.groups); }
  std::string operator()(const AddBias& /*each*/) const { return {}; }
  std::string operator()(const ScaleChannels& /*each*/) const { return {}; }
  template <class Kind>
  requires std::is_empty_v<Kind> std::string operator()(const Kind& /*each*/) const { return {}; }
};

}  // namespace

Words node_texts(const Network& network, const Block& block) {
  const auto reference = [&](NodeId node) {
    return node == block.origin                 ? "x"
           : network.nodes()[node].name.empty() ? text("@", node - block.origin)
                                                : network.nodes()[node].name;
  };
  const auto name_key = [](const std::string& name) { return name.empty() ? "" : " name=" + name; };
  Words texts;
  for (NodeId id = block.first; id < block.end; ++id) {
    const Node& node = network.nodes()[id];
    Words inputs;
    for (const NodeId input : node.inputs) inputs.push_back(reference(input));
    const bool is_input = network.as<Input>(id) != nullptr,
               is_conv = network.as<Conv>(id) != nullptr && !network.as<Conv>(id)->linear;
    texts.push_back(text(
        is_conv                                     ? "conv"
        : network.as<BatchNormalize>(id) != nullptr ? "batchnorm"
                                                    : node.word(),
        name_key(node.name),
        is_input || node.inputs == std::vector{id - 1} ? "" : " in=" + join_words(inputs, ","),
        node.like == kNoNode || (is_input && node.like == block.origin) ? ""
                                                                        : " like=" + reference(node.like),
        std::visit(OwnKeys{node}, node.primitive)));
  }
  const std::vector<Output> outputs = network.outputs();
  if (outputs.size() == 1 && outputs.front().node == network.last() && block.first < block.end) return texts;
  for (const Output& output : outputs)
    texts.push_back(text("output", &output == &outputs.front() ? "" : name_key(output.name),
                         " in=", reference(output.node)));
  return texts;
}

}  // namespace twinfuse::core

twinfuse::NetworkValue twinfuse::Network::node(std::string_view text, const std::vector<Value>& inputs) {
  using core::require;
  const std::vector<core::Words> entries = core::split_spec(text);
  require(entries.size() == 1, "A node's text has one kind and its keys, such as 'conv name=stem k=32 r=3'.");
  static const core::Words names = [] {
    core::Words all;
    for (const auto& [name, kind] : core::node_kinds()) all.push_back(name);
    return all;
  }();
  const std::string word = core::lower_case(entries.front().front());
  require(core::node_kinds().contains(word), "The node kind ", core::quote(word), " is unknown; use one of ",
          core::join_words(names, ", "), ".");
  const core::NodeKind& kind = core::node_kinds().at(word);
  const core::Fields fields(entries.front(), core::text("name ", kind.inputs != 0 ? "in " : "", kind.keys),
                            names);
  core::Entry entry{*this, fields, fields.has("name") ? fields.word("name") : "", inputs};
  require(inputs.empty() || !fields.has("in"), "The node has both inputs and the key in.");
  for (const std::string& each : fields.all("in")) entry.inputs.push_back(entry.find(each));
  if (entry.inputs.empty() && kind.inputs != 0)
    entry.inputs.push_back(entry.find(core::text("@", network().last())));
  require(kind.inputs < 0 || std::ssize(entry.inputs) == kind.inputs, "The node ", word, " reads ",
          kind.inputs, kind.inputs == 1 ? " value" : " values", ", not ", entry.inputs.size(), ".");
  if (kind.takes_name || entry.name.empty()) return kind.add(entry);
  require_free_name(entry.name);
  return name(kind.add(entry), entry.name);
}
