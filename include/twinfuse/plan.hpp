// A layer made ready for one input shape. It keeps no state between calls: the caller brings all memory.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "twinfuse/layer.hpp"
#include "twinfuse/report.hpp"

#pragma GCC visibility push(default)
namespace twinfuse {

// Sums `count` values over all ranks, in place. They are where the context computes, and the sum has to be
// ordered on `stream`.
using AllReduce = std::function<void(double* values, std::size_t count, Stream stream)>;

struct PlanOptions {
  // False plans no dx at all, as for a network's first layer.
  bool input_gradient = true;
  // False plans no gradients for the weight and bias of frozen batch norms, which lets them fuse with their
  // convolutions more often.
  bool frozen_bn_gradients = true;
  // True lets backward use the saved buffer as scratch: a smaller workspace, but one backward per forward.
  bool single_backward = false;
  std::optional<bool> tf32 = std::nullopt;  // Overrides the context's option.
  // A layer that the context has tuned at another batch or image size takes over the nearest such choices:
  // they are admitted again, but nothing is timed or compiled. True tunes for this size instead.
  bool retune = false;
  // On a GPU, backward runs weight gradients on a second stream, which it joins before it returns. The
  // results are the same. False saves a little workspace, and host time where calls are not captured.
  bool overlap_weight_gradients = true;
  // Non-empty synchronizes every batch norm in train mode: it normalizes by the statistics of all ranks'
  // batches. Parameter gradients stay this rank's share. The plan keeps a copy, which only its calls use.
  AllReduce all_reduce = {};
};

enum class Layouts {
  kDense,  // Activations and their gradients are dense NHWC and 16-byte aligned.
  kAny,    // They may be strided or misaligned, and are then converted through the workspace.
};

struct ForwardArgs {
  TensorView x = {};
  TensorView z = {};  // The residual, for a layer that takes one.
  TensorView y = {};
  // In the order of Layer::parameters(), in any floating type and layout. Those that are already as the
  // layer uses them (see ParameterInfo) are used in place; the rest are converted on each call.
  std::span<const TensorView> parameters = {};
  BufferView saved = {};      // Written here, read by backward. It holds no pointers.
  BufferView workspace = {};  // Scratch, free again once the call's work on the stream is done.
  Stream stream = nullptr;
  bool update_running_statistics = true;
  bool check = false;  // Runs every op a second way and compares. Allocates and synchronizes.
  // Of a Network, in the order of Plan::more_inputs() and Plan::more_outputs().
  std::span<const TensorView> more_inputs = {}, more_outputs = {};
};

struct BackwardArgs {
  TensorView x = {};
  TensorView y = {};  // Forward's result, unchanged.
  TensorView dy = {};
  TensorView dx = {};  // A gradient that is left out costs little or nothing.
  TensorView dz = {};
  std::span<const TensorView> parameters = {};
  // Parallel to `parameters`, or empty for none. Leave the running statistics' entries out (default views).
  std::span<const TensorView> gradients = {};
  BufferView saved = {};
  BufferView workspace = {};
  Stream stream = nullptr;
  bool accumulate = false;  // Adds to the parameter gradients. dx and dz are always overwritten.
  bool check = false;
  // Called with a gradient's position once all that is put on the stream from then on can read it.
  std::function<void(std::size_t)> on_gradient = {};
  // Of a Network. The first three are given as x, y and dy are. The last is written as dx is, and may be
  // empty.
  std::span<const TensorView> more_inputs = {}, more_outputs = {}, more_output_gradients = {},
                              more_input_gradients = {};
  // PlanOptions::single_backward for this call alone: it may overwrite the saved buffer.
  bool single_backward = false;
};

// An input of a Network besides x, or an output besides y.
struct TensorInfo {
  std::string name;
  Shape shape;
  bool has_gradient = true;
};

// Copies share one plan, which stays valid after its context is gone. Unchecked calls neither allocate device
// memory nor synchronize, so a CUDA graph can capture them; keep the plan for as long as that graph.
class Plan {
 public:
  struct Impl;
  explicit Plan(std::shared_ptr<const Impl> impl);

  const Shape& input_shape() const;   // [N, H, W, C]
  const Shape& output_shape() const;  // Also that of z.
  const std::vector<TensorInfo>& more_inputs() const;
  const std::vector<TensorInfo>& more_outputs() const;
  DType dtype() const;
  const std::vector<ParameterInfo>& parameters() const;
  std::size_t saved_bytes() const;
  std::size_t workspace_bytes(Layouts layouts = Layouts::kDense) const;
  // The workspace may be this much smaller in forward, and in a backward call with `single_backward`.
  std::size_t single_backward_saving() const;

  void forward(const ForwardArgs& args) const;
  void backward(const BackwardArgs& args) const;

  // True once a check has banned something that this plan runs. Plan again, and capture again.
  bool outdated() const;
  PlanReport report() const;

  const Impl& impl() const { return *impl_; }  // For the library's own use.

 private:
  std::shared_ptr<const Impl> impl_;
};

}  // namespace twinfuse
#pragma GCC visibility pop
