// What a public Layer holds: a graph of primitives in single-assignment form.
#pragma once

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
  std::size_t block = 0;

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
};

// Nodes that are tuned, audited and replayed together. They read the node before the first, and no other
// outside. The last is the block's result.
struct Block {
  LayerKind kind;
  std::int64_t in_channels;  // Zero takes any.
  std::string path = {};
  NodeId first = 1, end = 1;
};

class Network {
 public:
  static constexpr NodeId kInput = 0;

  // An empty sequence.
  Network() = default;
  // One block, for add() to fill.
  Network(LayerKind kind, std::int64_t in_channels);

  // To the last block. Each node but the last has to be read by a later one.
  NodeId add(Primitive primitive, std::string name, std::vector<NodeId> inputs);
  // The caller's z, shaped like the last node.
  NodeId add_residual();
  // Adds a member to a sequence. Throws, and changes nothing, if it cannot be one.
  void append(const std::string& name, const Network& member);
  // Blocks `first` to `end` alone, on `channels` channels. Several are named by their positions.
  Network slice(std::size_t first, std::size_t end, std::int64_t channels) const;
  // Of the norms at or below `path`. Returns how many there are.
  int set_mode(Mode mode, std::string_view path);

  const std::vector<Node>& nodes() const { return nodes_; }
  std::span<const Node> nodes(const Block& block) const;
  const std::vector<Block>& blocks() const { return blocks_; }
  NodeId output() const { return static_cast<NodeId>(nodes_.size()) - 1; }
  NodeId residual() const { return residual_; }
  bool has_residual() const { return residual_ != kNoNode; }
  // Whether it is one layer of that class, and no sequence.
  bool is(LayerKind kind) const { return !is_sequence_ && blocks_.front().kind == kind; }
  std::int64_t in_channels() const { return in_channels_; }
  std::size_t member_count() const { return member_count_; }
  std::string path(NodeId node) const;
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
  std::set<std::string> appended_names_;  // Of the members' parameters.
};

// With their full names.
std::vector<ParameterInfo> parameters(const Network& network, NodeId node);
std::vector<ParameterInfo> parameters(const Network& network);
// False if a norm is in eval mode.
bool has_backward(const Network& network);

}  // namespace twinfuse::core
