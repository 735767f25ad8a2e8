#include <array>
#include <functional>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "io/host_tensor.hpp"
#include "network/shapes.hpp"
#include "network/terminals.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse {
namespace {

constexpr std::array<std::string_view, 4> kInputKindNames{"noise", "flat", "constant", "harsh"};

// Element i of a tensor whose first axis is the image and whose last is the channel.
struct Activations {
  InputKind kind;
  std::uint64_t seed;
  Shape shape;

  double x(std::int64_t i, std::uint64_t bits) const {
    const std::int64_t c = i % shape.back(), row = i / shape.back();
    const double noise = core::bell(bits), level = core::bell(core::mix(core::mix(seed) + c));
    switch (kind) {
      case InputKind::kFlat:
        return level + (row < 8 && row % 2 == 0 ? noise : 0);
      case InputKind::kConstant:
        return static_cast<double>(core::mix(seed) % 4) * 2.5 - 2.5;
      case InputKind::kHarsh:
        return 10 * level + noise * (bits % 64 == 0 ? 30 : 1);
      default:
        return noise;
    }
  }

  double dy(std::int64_t i, std::uint64_t bits) const {
    if (kind == InputKind::kNoise) return core::bell(bits);
    const std::int64_t image = i / (element_count(shape) / shape.front());
    const double mean = core::bell(core::mix(core::mix(~seed) + image * shape.back() + i % shape.back()));
    return (mean + core::bell(bits)) * (kind == InputKind::kHarsh ? 0x1p-14 : 0x1p-6);
  }
};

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

std::string_view to_string(InputKind kind) { return kInputKindNames.at(static_cast<std::size_t>(kind)); }

InputKind parse_input_kind(std::string_view text) {
  for (std::size_t i = 0; i < kInputKindNames.size(); ++i) {
    if (text == kInputKindNames[i]) return static_cast<InputKind>(i);
  }
  core::fail(ErrorCode::kInvalidArgument, "The kind of data '", text,
             "' is unknown; use noise, flat, constant or harsh.");
}

TensorFile generate_inputs(const Spec& spec, std::uint64_t seed) {
  return generate_inputs_of_kind(spec, seed, InputKind::kNoise);
}

TensorFile generate_inputs_of_kind(const Spec& spec, std::uint64_t seed, InputKind kind) {
  const core::Network& layer = spec.layer.network();
  const std::vector<Shape> shapes = core::shapes(layer, core::input_shape(layer, spec.input));
  const DType dtype = spec.input.dtype;
  TensorFile file;
  const auto add = [&](const std::string& name, const Shape& shape, DType stored, const auto& value) {
    HostTensor& tensor = file.tensors[name] = io::make_tensor(shape, stored);
    std::uint64_t counter = core::mix(seed);
    for (const char letter : name) counter = core::mix(counter + static_cast<unsigned char>(letter));
    const std::int64_t count = element_count(shape);
    for (std::int64_t i = 0; i < count; ++i) {
      core::store(tensor.bytes.data(), stored, i, core::round_to(dtype, value(i, core::mix(counter + i))));
    }
  };
  for (const core::Terminal& terminal : core::terminals(layer)) {
    Shape shape = shapes[terminal.node];
    if (layer.is(core::LayerKind::kLayerNorm) && shape[1] * shape[2] == 1) shape = {shape[0], shape[3]};
    const Activations values{kind, seed, shape};
    if (!terminal.is_output()) {
      add(terminal.name, shape, dtype, std::bind_front(&Activations::x, values));
    } else if (core::has_backward(layer)) {
      add(terminal.gradient_name, shape, dtype, std::bind_front(&Activations::dy, values));
    }
  }
  for (const ParameterInfo& parameter : spec.layer.parameters()) {
    add(parameter.name, parameter.shape, DType::kF32,
        [&](std::int64_t /*i*/, std::uint64_t bits) { return parameter_value(parameter, bits); });
  }
  return file;
}

}  // namespace twinfuse
