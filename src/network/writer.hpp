// What the primitives' rules write their ops with. This part is common to both directions.
#pragma once

#include <optional>

#include "network/topology.hpp"
#include "ops/program.hpp"

namespace twinfuse::core {

struct Settings {
  DType dtype = DType::kF32;
  bool tf32 = false;  // Only ever set for f32.
  bool backward = true;
  bool input_gradient = true;
  bool frozen_bn_gradients = true;
  bool mixed = false;  // The backends may be mixed, which opens the forms and fusions that cuDNN lacks.
  bool synchronized = false;  // Batch norms in train mode exchange their sums with other ranks.
  // For a run that others are compared with: nothing is fused, and every decision is saved as a mask or an
  // argmax, where another run's can replace it.
  bool plain = false;
};

// How one batch norm runs. It changes both directions, so it is chosen before any op is written.
enum class Form {
  kPlain,      // Centred statistics, an f32 scale, and a tail op.
  kRawSums,    // The same from cuDNN's raw sums, which its convolutions can give.
  kHalfScale,  // Raw sums and an f16 scale, as fused op 5 needs in f16.
  kFolded,     // Applied, with its ReLU, on the next convolution's input, and never written out.
  kNorm,       // One norm op.
  kEpilogue,   // From running statistics, inside its own convolution, whose plain output is never written.
  kGram,       // Likewise in training, after a 1x1 convolution, from the products of that one's input.
};

inline bool runs_in_convolution(Form form) { return form == Form::kEpilogue || form == Form::kGram; }

struct NodeChoice {
  Form form = Form::kPlain;  // For a batch norm.
  Gate mask = Gate::kBits;   // For a ReLU, if it writes one.
};

// Where the backward pass finds the decisions of one max pool, or one activation with a kink. Every choice of
// forms has the same ones, in order.
struct Decider {
  Op op;  // kMaxPool; or kActivationGrad, whose gate is Gate::kNone if the signs of y decide.
  Binding tensors;
  std::size_t member = 0;
};

// What a node's forward rule leaves for its backward rule.
struct Saved {
  Op op = {};
  Binding tensors = {};
  bool joined = false;  // It became a stage of the op that makes its input.
  std::optional<Decider> decider = std::nullopt;
};

// The type in which ops take a parameter, and give its gradient.
DType working_dtype(const ParameterInfo& parameter, DType activations);

// A network on its way to becoming a program.
struct Draft {
  // Gives each parameter, and each gradient of one, its tensor.
  Draft(const Network& of, const Shape& input, const Settings& with, std::vector<NodeChoice> chosen);

  const Network& network;
  Topology topology;
  Settings settings;
  Program program;
  std::vector<TensorId> parameters, gradients;  // Both in the order of core::parameters.
  // For each node.
  std::vector<NodeChoice> choices;
  std::vector<Shape> shapes;
  std::vector<bool> wanted;
  std::vector<std::size_t> first_parameter;  // With one more entry, for the end.
  std::vector<Saved> saved;
};

class Writer {
 public:
  explicit Writer(Draft& draft) : draft_(draft) {}

  const Network& network() const { return draft_.network; }
  const Topology& topology() const { return draft_.topology; }
  const Settings& settings() const { return draft_.settings; }
  NodeId input(NodeId node) const { return network().nodes()[node].inputs.front(); }
  const Shape& shape(NodeId value) const { return draft_.shapes[value]; }
  // Whether a gradient that the plan gives depends on the value's.
  bool wants(NodeId value) const { return value != kNoNode && settings().backward && draft_.wanted[value]; }
  // Form::kPlain for kNoNode.
  Form form(NodeId norm) const { return norm == kNoNode ? Form::kPlain : draft_.choices[norm].form; }
  Gate mask_format(NodeId relu) const { return draft_.choices[relu].mask; }
  Saved& saved(NodeId node) const { return draft_.saved[node]; }
  // By the position in the primitive's own list.
  TensorId parameter(NodeId node, int i) const { return draft_.parameters[draft_.first_parameter[node] + i]; }
  TensorId gradient(NodeId node, int i) const { return draft_.gradients[draft_.first_parameter[node] + i]; }

  // `op` with the shape and type of a value.
  Op on(NodeId value, Op op) const;
  // `op` on one statistic for each of its channels.
  Op per_channel(NodeId value, Op op) const;
  // Appends the op as Program::add does, under the node's name.
  Binding add(NodeId node, const Op& op, const Binding& tensors) const;
  TensorId new_tensor(std::size_t bytes) const { return draft_.program.add_tensor(bytes); }
  TensorId new_tensor_like(NodeId value) const;

 private:
  Draft& draft_;
};

}  // namespace twinfuse::core
