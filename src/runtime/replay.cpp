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
  const Layer layer = part(number, number + 1);
  const bool residual = layer.network().has_residual();
  const DType dtype = settings_.dtype;
  Replay replay{{layer,
                 {member.input[0], member.input[1], member.input[2], dtype},
                 dtype != DType::kF32 || settings_.tf32},
                {}};

  std::map<std::string, HostTensor>& tensors = replay.tensors.tensors;
  const auto fetch = [&](const std::string& name, const TensorView& view) {
    tensors[name] = download(view, *engine_->platform.device, stream);
  };
  const Shape& output = member.output;
  const bool backward = instruction >= planned_.forward_instructions;
  fetch("x", {addresses[member.x], dtype, member.input});
  if (backward) fetch("dy", {addresses[member.dy], dtype, output});
  if (residual && !backward) fetch("z", {addresses[lowered.z], dtype, output});
  // Backward is not given z.
  if (residual && backward)
    tensors["z"] = {dtype, output, std::vector<std::byte>(tensors["dy"].bytes.size())};
  std::size_t index = member.first_parameter;
  for (const ParameterInfo& info : layer.parameters()) {
    fetch(info.name, info.view(addresses[lowered.parameters[index++]], working_dtype(info, dtype)));
  }
  return replay;
}

}  // namespace twinfuse::layers
