#include "core/layer_spec.hpp"
#include "core/numeric.hpp"
#include "io/host_tensor.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse {
namespace {

double activation_value(std::uint64_t bits) { return core::bell(bits); }

// Far enough from PyTorch's initial 0 and 1 that a parameter which is dropped or swapped shows.
double parameter_value(const ParameterInfo& parameter, std::uint64_t bits) {
  switch (parameter.kind) {
    case ParameterKind::kConvWeight:
    case ParameterKind::kLinearWeight:
      return core::bell(bits) / std::sqrt(static_cast<double>(parameter.fan_in));
    case ParameterKind::kBnWeight:
      return (0.5 + core::uniform(bits)) * (bits % 4 == 0 ? -1 : 1);
    case ParameterKind::kRunningVar:
      return 0.5 + core::uniform(bits);
    default:
      return 0.25 * core::bell(bits);
  }
}

}  // namespace

TensorFile generate_inputs(const Spec& spec, std::uint64_t seed) {
  const core::LayerSpec& layer = spec.layer.spec();
  Shape in = core::input_shape(layer, spec.input), out = core::output_shape(layer, in);
  if (layer.kind == core::LayerKind::kLayerNorm && in[1] * in[2] == 1) in = out = {in[0], in[3]};
  const DType dtype = spec.input.dtype;
  TensorFile file;
  const auto add = [&](const std::string& name, const Shape& shape, DType stored, const auto& value) {
    HostTensor& tensor = file.tensors[name] = io::make_tensor(shape, stored);
    std::uint64_t counter = core::mix(seed);
    for (const char letter : name) counter = core::mix(counter + static_cast<unsigned char>(letter));
    const std::int64_t count = element_count(shape);
    for (std::int64_t i = 0; i < count; ++i) {
      core::store(tensor.bytes.data(), stored, i, core::round_to(dtype, value(core::mix(counter + i))));
    }
  };
  add("x", in, dtype, activation_value);
  if (layer.residual) add("z", out, dtype, activation_value);
  if (core::has_backward(layer)) add("dy", out, dtype, activation_value);
  for (const ParameterInfo& parameter : spec.layer.parameters()) {
    add(parameter.name, parameter.shape, DType::kF32,
        [&](std::uint64_t bits) { return parameter_value(parameter, bits); });
  }
  return file;
}

}  // namespace twinfuse
