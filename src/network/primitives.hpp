// What a network is made of. Each primitive's rules are in its file in primitives/.
#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ops/op.hpp"

namespace twinfuse::core {

// A node's place in its network. It also names the node's one result.
using NodeId = int;
inline constexpr NodeId kNoNode = -1;

class ForwardWriter;
class BackwardWriter;
struct Gradient;

struct ShapeQuery {
  std::span<const Shape> inputs;  // Each is [N, H, W, C].
  std::string path;               // For messages.
  bool synchronized;              // A batch norm may then have one value a channel.
};

// The rules of a primitive:
//   shape       gives the result's, or throws a sentence that names the node;
//   parameters  lists them, by their names below the node's path;
//   forward     writes ops, or adds a stage to the op that makes its input;
//   backward    turns the gradient of its result into those of its inputs and parameters.
// kWord stands for a node without a path in reports.
#define TWINFUSE_PRIMITIVE(word)                       \
  static constexpr const char* kWord = word;           \
  Shape shape(const ShapeQuery& query) const;          \
  std::vector<ParameterInfo> parameters() const;       \
  void forward(ForwardWriter& out, NodeId node) const; \
  void backward(BackwardWriter& out, NodeId node, const Gradient& gradient) const

// alpha * conv(x, weight) [+ bias]
struct Conv {
  Geometry window;  // Without n, h and w.
  bool bias = false;
  double alpha = 1;     // Only with a bias.
  bool linear = false;  // The weight of a 1x1 window is [K, C].
  TWINFUSE_PRIMITIVE("linear");
};

struct BatchNormalize {
  std::int64_t channels;
  BnOptions options;
  TWINFUSE_PRIMITIVE("bn");
};

struct LayerNormalize {
  std::int64_t channels;
  BnOptions options;  // Without a momentum.
  TWINFUSE_PRIMITIVE("layernorm");
};

// x + bias
struct AddBias {
  std::int64_t channels;
  TWINFUSE_PRIMITIVE("bias");
};

// first + alpha * second
struct Add {
  double alpha = 1;
  TWINFUSE_PRIMITIVE("add");
};

struct Relu {
  TWINFUSE_PRIMITIVE("relu");
};

struct PoolMax {
  Geometry window;  // Without n, h, w, c and k.
  TWINFUSE_PRIMITIVE("maxpool");
};

// The mean of each image's channel.
struct PoolGlobal {
  TWINFUSE_PRIMITIVE("avgpool");
};

// A tensor that the caller brings. Any but the first has the shape of the node before it.
struct Input {
  TWINFUSE_PRIMITIVE("input");
};

#undef TWINFUSE_PRIMITIVE

using Primitive =
    std::variant<Input, Conv, BatchNormalize, LayerNormalize, AddBias, Add, Relu, PoolMax, PoolGlobal>;

}  // namespace twinfuse::core
