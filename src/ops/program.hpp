// A straight list of ops over numbered tensors. Layers and decompositions are both written as one.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "ops/ports.hpp"

namespace twinfuse::core {

using TensorId = int;
inline constexpr TensorId kNoTensor = -1;

// Which tensor stands at each port.
class Binding {
 public:
  using Pairs = std::initializer_list<std::pair<Port, TensorId>>;

  Binding(Pairs pairs = {}) {
    tensors_.fill(kNoTensor);
    for (const auto& [port, tensor] : pairs) (*this)[port] = tensor;
  }
  TensorId& operator[](Port port) { return tensors_[static_cast<std::size_t>(port)]; }
  TensorId operator[](Port port) const { return tensors_[static_cast<std::size_t>(port)]; }
  Binding with(Pairs pairs) const {
    Binding copy = *this;
    for (const auto& [port, tensor] : pairs) copy[port] = tensor;
    return copy;
  }
  bool contains(TensorId tensor) const { return std::ranges::find(tensors_, tensor) != tensors_.end(); }
  // Over all ports, bound or not.
  auto begin() { return tensors_.begin(); }
  auto end() { return tensors_.end(); }
  auto begin() const { return tensors_.begin(); }
  auto end() const { return tensors_.end(); }

 private:
  std::array<TensorId, kPortCount> tensors_{};
};

struct Step {
  Op op;
  Binding tensors;  // Only the op's own ports are bound.
  std::string layer;
  std::vector<std::string> member_layers = {};  // Of a group. Empty if they are all `layer`.

  const std::string& layer_of(std::size_t member) const {
    return member_layers.empty() ? layer : member_layers[member];
  }
};

struct Program {
  std::vector<std::size_t> tensor_bytes;
  std::vector<Step> steps;

  TensorId add_tensor(std::size_t bytes);
  // Appends the op on the entries of `tensors` that it has ports for. An output left unbound gets a new
  // tensor, unless it is transient. Returns `tensors` with those added.
  Binding add(const Op& op, Binding tensors, std::string layer = {});
};

}  // namespace twinfuse::core
