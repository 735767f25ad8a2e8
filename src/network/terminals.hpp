// The activations that pass between a layer and its caller, and where each stands in a call's arguments.
#pragma once

#include <array>
#include <functional>

#include "network/network.hpp"
#include "twinfuse/plan.hpp"

namespace twinfuse::core {

// Before a name, for the gradient of that parameter, input or output.
inline constexpr const char* kGradientPrefix = "grad.";

struct Terminal {
  enum class Role { kX, kZ, kMoreInput, kY, kMoreOutput };

  Role role;
  std::size_t index;  // Among the further inputs or outputs.
  NodeId node;
  std::string name, gradient_name;  // As tensor files have them.
  bool has_gradient = true;

  bool is_output() const { return role == Role::kY || role == Role::kMoreOutput; }
};

// x first, then the other inputs, then the outputs.
std::vector<Terminal> terminals(const Network& network);

// A default view where the call has none.
const TensorView& value_in(const ForwardArgs& args, const Terminal& terminal);
const TensorView& value_in(const BackwardArgs& args, const Terminal& terminal);
const TensorView& gradient_in(const BackwardArgs& args, const Terminal& terminal);

// The other way: arguments with nothing but the activations, which last as long as this does.
class TerminalViews {
 public:
  // `view` gives the tensor of each name and gradient name.
  TerminalViews(const std::vector<Terminal>& all, const std::function<TensorView(const std::string&)>& view);

  ForwardArgs forward() const;
  BackwardArgs backward() const;

 private:
  struct Views {
    std::vector<TensorView> values, gradients;
  };
  const Views& of(Terminal::Role role) const { return by_role_[static_cast<std::size_t>(role)]; }

  std::array<Views, 5> by_role_;
};

}  // namespace twinfuse::core
