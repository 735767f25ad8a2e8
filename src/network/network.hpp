// What a public Layer holds: a graph of primitives in single-assignment form.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "network/primitives.hpp"

namespace twinfuse::core {

struct Node {
  Primitive primitive;
  std::string name = {};            // Below its block's path.
  std::vector<NodeId> inputs = {};  // All come before it.
  NodeId like = kNoNode;            // A node before it whose size it takes, and which it need not read.
  std::size_t block = 0;
  std::int64_t channels = 0;  // Of its result. Zero if the network takes any number.
  std::uint64_t stamp = 0;    // No other node has it, but for copies of this network.

  const char* word() const;
  // Null unless it is a norm.
  const BnOptions* norm_options() const;
};

// The layer class that built a block. Spec text prints it, and planning takes no notice.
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
  kNetwork,  // Built by hand.
};

// Nodes that are tuned, audited and replayed together. Each layer starts as one block, which reads the node
// before it. See partition.hpp.
struct Block {
  LayerKind kind;
  std::int64_t in_channels;  // Zero takes any.
  std::string path = {};
  NodeId first = 1, end = 1;
  NodeId origin = 0;  // The input of the layer that it belongs to.
};

struct Output {
  NodeId node;
  std::string name = {};  // The first is y, and needs none.
};

// For what the public Network's methods may add.
inline constexpr int kMostNodes = 16384;

class Network {
 public:
  static constexpr NodeId kInput = 0;

  // An empty sequence.
  Network() = default;
  // One block, for add() to fill.
  Network(LayerKind kind, std::int64_t in_channels);

  // To the last block.
  NodeId add(Primitive primitive, std::string name, std::vector<NodeId> inputs, NodeId like = kNoNode);
  void rename(NodeId node, std::string name);
  void add_output(Output output);
  // The caller's z, shaped like the last node.
  NodeId add_residual();
  // Adds a member to a sequence. Throws, and changes nothing, if it cannot be one.
  void append(const std::string& name, const Network& member);
  // Gives each output a node of its own, which nothing else reads.
  void isolate_outputs();
  // Starts a block at each of the nodes, which are in order.
  void cut_before(const std::vector<NodeId>& starts);
  // Of the norms at or below `path`. Returns how many there are.
  int set_mode(Mode mode, std::string_view path);

  const std::vector<Node>& nodes() const { return nodes_; }
  std::span<const Node> nodes(const Block& block) const;
  const std::vector<Block>& blocks() const { return blocks_; }
  NodeId last() const { return static_cast<NodeId>(nodes_.size()) - 1; }
  // The last node, if none was added.
  std::vector<Output> outputs() const { return outputs_.empty() ? std::vector<Output>{{last()}} : outputs_; }
  bool declares_outputs() const { return !outputs_.empty(); }
  NodeId residual() const { return residual_; }
  bool has_residual() const { return residual_ != kNoNode; }
  // Whether it is one layer of that class, and no sequence.
  bool is(LayerKind kind) const { return !is_sequence_ && blocks_.front().kind == kind; }
  std::int64_t in_channels() const { return in_channels_; }
  std::size_t member_count() const { return member_count_; }
  std::string path(NodeId node) const;
  // For messages and reports: the path, or for a node without a name in a network built by hand, its kind and
  // number.
  std::string label(NodeId node) const;
  std::string label(const Block& block) const;
  // kNoNode if none has the name.
  NodeId named(const std::string& name) const;
  // Whether a parameter, an input or an output has the name.
  bool names_tensor(const std::string& name) const { return tensor_names_.contains(name); }
  // Null if there is no such node, or it is another primitive.
  template <class Kind>
  const Kind* as(NodeId node) const {
    return node == kNoNode ? nullptr : std::get_if<Kind>(&nodes_[node].primitive);
  }
  // A block's primitives of one kind, in order.
  template <class Kind>
  std::vector<Kind> all(const Block& block) const {
    std::vector<Kind> found;
    for (const Node& node : nodes(block)) {
      if (const Kind* each = std::get_if<Kind>(&node.primitive)) found.push_back(*each);
    }
    return found;
  }

 private:
  void copy_block(const Network& from, const Block& block, std::string path);

  std::vector<Node> nodes_ = {{Input{}}};
  std::vector<Block> blocks_;
  NodeId residual_ = kNoNode;
  std::int64_t in_channels_ = 0;
  bool is_sequence_ = true;
  std::size_t member_count_ = 0;
  std::vector<Output> outputs_;
  std::map<std::string, NodeId> named_;
  std::set<std::string> tensor_names_;
};

// With their full names.
std::vector<ParameterInfo> parameters(const Network& network, NodeId node);
std::vector<ParameterInfo> parameters(const Network& network);
// Throws, naming the node, if one is neither read nor an output.
void require_whole(const Network& network);

// For each node: whether a gradient that a plan gives depends on that of its result.
std::vector<bool> wanted_values(const Network& network, bool input_gradient);

// False if a norm is in eval mode.
bool has_backward(const Network& network);

}  // namespace twinfuse::core
