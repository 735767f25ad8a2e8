#include "network/writer.hpp"

#include "network/shapes.hpp"

namespace twinfuse::core {

DType working_dtype(const ParameterInfo& parameter, DType activations) {
  return parameter.follows_activations() ? activations : Op{.dtype = activations}.stat_dtype();
}

Draft::Draft(const Network& of, const Shape& input, const Settings& with, std::vector<NodeChoice> chosen)
    : network(of),
      topology(of),
      settings(with),
      choices(std::move(chosen)),
      shapes(core::shapes(of, input, with.synchronized)),
      wanted(wanted_values(of, with.input_gradient)),
      first_parameter{0},
      saved(shapes.size()) {
  for (NodeId node = 0; node <= network.last(); ++node) {
    for (const ParameterInfo& info : core::parameters(network, node)) {
      const std::size_t bytes = element_count(info.shape) * size_of(working_dtype(info, settings.dtype));
      parameters.push_back(program.add_tensor(bytes));
      gradients.push_back(settings.backward && info.trainable() ? program.add_tensor(bytes) : kNoTensor);
    }
    first_parameter.push_back(parameters.size());
  }
}

Op Writer::on(NodeId value, Op op) const {
  const Shape& sizes = shape(value);
  op.shape = {sizes[0], sizes[1], sizes[2], sizes[3]};
  op.dtype = settings().dtype;
  return op;
}

Op Writer::per_channel(NodeId value, Op op) const {
  op.shape = {.c = shape(value)[3]};
  op.dtype = on(value, {}).stat_dtype();
  return op;
}

Binding Writer::add(NodeId node, const Op& op, const Binding& tensors) const {
  const std::string label = network().label(node);
  return draft_.program.add(op, tensors, label.empty() ? network().nodes()[node].word() : label);
}

TensorId Writer::new_tensor_like(NodeId value) const {
  return new_tensor(element_count(shape(value)) * size_of(settings().dtype));
}

}  // namespace twinfuse::core
