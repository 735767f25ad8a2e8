// Any network of convolutions, norms, activations, sums, products and pooling, as one layer. docs/networks.md
// is the guide. twinfuse.hpp leaves this header out, since many programs have a Network of their own.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "twinfuse/layer.hpp"

#pragma GCC visibility push(default)
namespace twinfuse {

// The result of one node: an [N, H, W, C] tensor. It serves in its network, and in copies made of that
// afterwards.
struct NetworkValue {
  int node = -1;
  std::uint64_t stamp = 0;
};

struct InputOptions {
  std::int64_t channels = 0;  // Zero is that of `like`.
  std::optional<NetworkValue> like =
      std::nullopt;  // Its height and width are that value's; x's if it is unset.
  Size2 stride = 1;  // Divides those, rounding up.
  Size2 size =
      0;  // Unless zero, its height and width in every plan. 1 gives one value for each image and channel.
  bool gradient = true;  // False for a mask, such as drop path's, which then costs the least.
};

struct ConvOptions {
  std::int64_t out_channels = 0;
  Size2 kernel = 1;
  Size2 stride = 1;
  Padding padding = 0;
  Size2 dilation = 1;
  std::int64_t groups = 1;
  bool bias = false;
  double alpha = 1;          // Multiplies the result before the bias. Only for conv(), with a bias.
  Size2 output_padding = 0;  // Only for conv_transpose(). It has to be less than the stride.
};

struct NormOptions {
  BnOptions bn = {};
  bool affine = true;              // False leaves out the weight and the bias.
  bool running_statistics = true;  // False leaves them out, and takes the batch's in every mode.
};

// As in PyTorch.
struct PoolOptions {
  Size2 kernel = 2;
  Size2 stride = 0;  // Zero is the kernel's size.
  Padding padding = 0;
  bool ceil_mode = false;
  Size2 dilation = 1;             // Only for max_pool().
  bool count_include_pad = true;  // These two only for avg_pool().
  int divisor_override = 0;
};

enum class Interpolation { kNearest, kBilinear };

// Set one of the first three.
struct UpsampleOptions {
  Size2 scale = 0;
  Size2 size = 0;
  std::optional<NetworkValue> like = std::nullopt;  // To that value's height and width.
  Interpolation mode = Interpolation::kNearest;
  bool align_corners = false;
};

// Each method adds a node and returns its result. A name prefixes the node's parameters, as a module's path
// does in PyTorch, and has letters, digits, '_', '-' and '.'. A method that throws changes nothing. Sizes are
// known only to a plan, so that is what refuses a shape that does not fit, or a node that nothing reads. A
// network has at most 16,384 nodes.
class Network : public Layer {
 public:
  using Value = NetworkValue;

  explicit Network(std::int64_t in_channels);

  // The first input.
  Value x() const;
  // A further one. Calls take them in this order, as `more_inputs`.
  Value input(const std::string& name, const InputOptions& options = {});
  // The first is y, and needs no name. Calls take the others in this order, as `more_outputs`. Without any, y
  // is the last node's result.
  void output(Value value, const std::string& name = {});

  Value conv(const std::string& name, Value x, const ConvOptions& options);
  // Its weight is [in, out / groups, R, S].
  Value conv_transpose(const std::string& name, Value x, const ConvOptions& options);
  Value linear(const std::string& name, Value x, std::int64_t out_features, bool bias = true);
  Value batch_norm(const std::string& name, Value x, const NormOptions& options = {});
  Value layer_norm(const std::string& name, Value x, double eps = 1e-5, Mode mode = Mode::kTrain);
  Value bias(const std::string& name, Value x);
  // Layer scale: a product with one weight for each channel. `name` is the weight's whole name.
  Value scale(const std::string& name, Value x);
  // The nodes of a layer with one input and one output.
  Value layer(const std::string& name, Value x, const Layer& layer);

  Value activation(Value x, Activation function, double slope = kDefaultSlope);
  // first + alpha * second
  Value add(Value first, Value second, double alpha = 1);
  // `factor` has the shape of x, or [N, 1, 1, C], or [N, 1, 1, 1].
  Value multiply(Value x, Value factor);

  Value max_pool(Value x, const PoolOptions& options);
  Value avg_pool(Value x, const PoolOptions& options);
  Value global_avg_pool(Value x);
  Value upsample(Value x, const UpsampleOptions& options);
  // With zeros.
  Value pad(Value x, Padding padding);

  // These four work on channels.
  Value concat(const std::vector<Value>& parts);
  Value slice(Value x, std::int64_t first, std::int64_t count);
  std::vector<Value> split(Value x, const std::vector<std::int64_t>& counts);
  Value shuffle(Value x, std::int64_t groups);

  // One node as spec text has it, such as "conv name=stem k=32 r=3 pad=1". It reads `inputs`, or else what
  // its key `in` names, or else the last node.
  Value node(std::string_view text, const std::vector<Value>& inputs = {});

  // Names a node that has no name yet, for reports and errors.
  Value name(Value value, const std::string& name);
  std::int64_t channels(Value value) const;

 private:
  class Builder;
  void require_free_name(const std::string& name);
};

}  // namespace twinfuse
#pragma GCC visibility pop
