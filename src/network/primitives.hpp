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
  const Shape* like;              // Null unless the node takes its size from another.
  std::string path;               // For messages.
  bool in_layer_class;
  bool synchronized;  // A batch norm may then have one value a channel.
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

// The data gradient of a convolution, whose k channels are this one's input.
struct ConvTranspose {
  Geometry window;
  Size2 output_padding = 0;
  bool bias = false;
  TWINFUSE_PRIMITIVE("convtranspose");
};

struct BatchNormalize {
  std::int64_t channels;
  BnOptions options;
  bool affine = true, running = true;  // Whether it has a weight and a bias, and running statistics.
  // Without running statistics it takes the batch's in every mode.
  Mode mode() const { return running ? options.mode : Mode::kTrain; }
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

// first * second, where the second has a value for each element, each image and channel, or each image.
struct Multiply {
  TWINFUSE_PRIMITIVE("multiply");
};

// x * weight. The weight has the node's own name.
struct ScaleChannels {
  std::int64_t channels;
  TWINFUSE_PRIMITIVE("scale");
};

struct Activate {
  ActivationStage stage;  // Without a gate.
  TWINFUSE_PRIMITIVE("activation");
};

struct PoolMax {
  Geometry window;  // Without n, h, w, c and k.
  bool ceil_mode = false;
  TWINFUSE_PRIMITIVE("maxpool");
};

struct PoolMean {
  Geometry window;
  bool ceil_mode = false, counts_padding = true;
  int divisor = 0;  // Zero is the number of values.
  TWINFUSE_PRIMITIVE("meanpool");
};

// The mean of each image's channel.
struct PoolGlobal {
  TWINFUSE_PRIMITIVE("avgpool");
};

// To the size of the node that it is like, or to `size`, or else by `scale`.
struct Upsample {
  Resampling method;
  Size2 scale = 1, size = 0;
  TWINFUSE_PRIMITIVE("upsample");
};

struct PadZeros {
  Geometry window;  // Its padding alone.
  TWINFUSE_PRIMITIVE("pad");
};

struct Concat {
  TWINFUSE_PRIMITIVE("concat");
};

struct SliceChannels {
  std::int64_t first, count;
  TWINFUSE_PRIMITIVE("slice");
};

struct ShuffleChannels {
  std::int64_t groups;
  TWINFUSE_PRIMITIVE("shuffle");
};

// A copy, for an output that is also an input or is read again.
struct Identity {
  TWINFUSE_PRIMITIVE("output");
};

// A tensor that the caller brings. Any but the first has the shape of the node that it is like, but for
// these.
struct Input {
  std::int64_t channels = 0;
  Size2 size = 0, stride = 1;
  bool gradient = true;
  TWINFUSE_PRIMITIVE("input");
};

#undef TWINFUSE_PRIMITIVE

using Primitive = std::variant<Input, Conv, ConvTranspose, BatchNormalize, LayerNormalize, AddBias, Add,
                               Multiply, ScaleChannels, Activate, PoolMax, PoolMean, PoolGlobal, Upsample,
                               PadZeros, Concat, SliceChannels, ShuffleChannels, Identity>;

}  // namespace twinfuse::core
