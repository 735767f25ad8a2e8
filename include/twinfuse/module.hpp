#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "twinfuse/context.hpp"

#pragma GCC visibility push(default)
namespace twinfuse {

struct ModuleOptions {
  std::uint64_t seed = 0;
  Stream stream = nullptr;
  bool input_gradient = true;
};

// A layer with its own f32 parameters, gradients and buffers, and a plan for each shape that it has seen.
// It checks the steps that the context's check_every names, counting forward calls.
class Module {
 public:
  Module(Context context, Layer layer, const ModuleOptions& options = {});
  Module(Module&&) noexcept;
  Module& operator=(Module&&) noexcept;
  ~Module();

  // The result is valid until the next forward. It and x must stay unchanged until backward.
  TensorView forward(const TensorView& x, const TensorView& z = {});
  // Of the last forward. Returns dx, which is valid until the next forward or backward.
  TensorView backward(const TensorView& dy, bool accumulate = false);
  // The same for a Network with several inputs or outputs. x comes first, as do y, dy and dx. An input
  // without a gradient gets a default view.
  std::vector<TensorView> forward_all(const std::vector<TensorView>& inputs);
  std::vector<TensorView> backward_all(const std::vector<TensorView>& output_gradients,
                                       bool accumulate = false);

  // dz of the last backward, for a layer that takes a residual.
  TensorView residual_gradient() const;

  const Layer& layer() const;
  void set_mode(Mode mode, std::string_view path = {});
  // Both in the order of layer().parameters(). Running statistics have default views as gradients.
  std::span<const TensorView> parameters() const;
  std::span<const TensorView> gradients() const;
  // For a ConvBn: a ConvBias module that gives what this one gives in eval mode. See twinfuse::fold.
  Module fold() const;
  // The plan of the last forward.
  const Plan& plan() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace twinfuse
#pragma GCC visibility pop
