// Executable: fetching one layer's inputs in the middle of a call.
#include "runtime/executable.hpp"

namespace twinfuse::layers {
namespace {

// `view` is dense in some order of its axes. The result is dense in the order of its shape.
HostTensor download(const TensorView& view, core::Device& device, Stream stream) {
  const std::size_t bytes = element_count(view.shape) * size_of(view.dtype);
  std::vector<std::byte> raw(bytes);
  device.copy(raw.data(), view.data, bytes, stream);
  if (view.strides.empty()) return {view.dtype, view.shape, std::move(raw)};
  HostTensor tensor{view.dtype, view.shape, std::vector<std::byte>(bytes)};
  const core::Conversion reorder = conversion({raw.data(), view.dtype, view.shape, view.strides},
                                              {tensor.bytes.data(), view.dtype, view.shape});
  for (std::int64_t i = 0; i < reorder.count(); ++i) reorder.apply(i);
  return tensor;
}

}  // namespace

Replay Executable::gather_replay(std::size_t instruction, const std::vector<void*>& addresses,
                                 Stream stream) const {
  const Lowered& lowered = planned_.lowered;
  const std::size_t number = planned_.member_of_instruction[instruction];
  const Member& member = lowered.members[number];
  core::Part part = parts_.take(number, number + 1);
  const std::vector<core::Terminal> terminals = core::terminals(part.network);
  const Layer layer(std::make_shared<core::Network>(std::move(part.network)));
  const DType dtype = settings_.dtype;
  Replay replay{
      {layer, {part.input[0], part.input[1], part.input[2], dtype}, dtype != DType::kF32 || settings_.tf32},
      {}};

  std::map<std::string, HostTensor>& tensors = replay.tensors.tensors;
  const auto fetch = [&](const std::string& name, const TensorView& view) {
    tensors[name] = download(view, *engine_->platform.device, stream);
  };
  const bool backward = instruction >= planned_.forward_instructions;
  for (std::size_t i = 0; i < terminals.size(); ++i) {
    const core::Terminal& terminal = terminals[i];
    if (terminal.is_output() && !backward) continue;
    const Crossing& crossing = lowered.crossings.at(part.origins[i]);
    const TensorId tensor = (terminal.is_output() ? crossing.gradient : crossing.value).tensor;
    const std::string& name = terminal.is_output() ? terminal.gradient_name : terminal.name;
    const Shape& shape = parts_.shape(part.origins[i]);
    // Backward is not given z, and an output may have no gradient.
    if (tensor == kNoTensor || (backward && terminal.role == core::Terminal::Role::kZ)) {
      tensors[name] = {dtype, shape, std::vector<std::byte>(element_count(shape) * size_of(dtype))};
    } else {
      fetch(name, {addresses[tensor], dtype, shape});
    }
  }
  std::size_t index = member.first_parameter;
  for (const ParameterInfo& info : layer.parameters()) {
    fetch(info.name, info.view(addresses[lowered.parameters[index++]], working_dtype(info, dtype)));
  }
  return replay;
}

}  // namespace twinfuse::layers
