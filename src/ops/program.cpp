#include "ops/program.hpp"

#include <stdexcept>

#include "base/text.hpp"

namespace twinfuse::core {

TensorId Program::add_tensor(std::size_t bytes) {
  tensor_bytes.push_back(bytes);
  return static_cast<TensorId>(tensor_bytes.size()) - 1;
}

Binding Program::add(const Op& op, Binding tensors, std::string layer) {
  Binding own;
  for (const PortInfo& info : ports(op)) {
    TensorId& tensor = tensors[info.port];
    if (tensor == kNoTensor && info.transient) continue;
    if (tensor == kNoTensor && !info.reads()) tensor = add_tensor(info.bytes());
    if (tensor == kNoTensor || tensor_bytes[tensor] != info.bytes()) {
      throw std::logic_error(text("The port ", name(info.port), " of ", describe(op), " is wired wrongly."));
    }
    own[info.port] = tensor;
  }
  steps.push_back({op, own, std::move(layer)});
  return tensors;
}

}  // namespace twinfuse::core
