#include "support/op_catalogue.hpp"

#include <map>

#include "core/decompose.hpp"
#include "core/text.hpp"
#include "layers/lowering.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

void add(const core::Program& program, std::map<std::string, core::Op>& ops) {
  for (const core::Step& step : program.steps) {
    if (!ops.emplace(core::describe(step.op), step.op).second) continue;
    if (const auto parts = core::decompose(step.op)) add(*parts, ops);
  }
}

}  // namespace

std::vector<core::Op> ops_of(const std::vector<std::string>& specs) {
  std::map<std::string, core::Op> ops;
  for (const std::string& text : specs) {
    const Spec spec = parse_spec(text);
    const core::LayerSpec& layer = spec.layer.spec();
    const layers::Settings settings{spec.input.dtype, spec.tf32 && spec.input.dtype == DType::kF32,
                                    core::has_backward(layer)};
    std::vector<layers::Schedule> schedules = layers::plain_schedules(layer, settings);
    const Shape input = core::input_shape(layer, spec.input);
    add(layers::lower(layer, input, settings, schedules).program, ops);
    if (schedules.size() != 1) continue;
    // No op depends on more than two knobs.
    for (int round = 0; round < 2; ++round) {
      for (const layers::Schedule& from : std::vector(schedules)) {
        for (std::size_t knob = 0; knob < from.knob_count(); ++knob) {
          for (const layers::Schedule& variant : from.variants(knob)) schedules.push_back(variant);
        }
      }
    }
    for (const layers::Schedule& each : schedules)
      add(layers::lower(layer, input, settings, {each}).program, ops);
  }
  std::vector<core::Op> result;
  result.reserve(ops.size());
  for (const auto& entry : ops) result.push_back(entry.second);
  return result;
}

std::vector<std::string> specs_of_every_kind(int channels, DType dtype) {
  const std::string input = core::text(" n=3 h=9 w=7 c=", channels, " dtype=", to_string(dtype));
  const std::string k = core::text(" k=", channels);
  return {"basic" + input + k,
          "basic" + input + k + " mode=frozen bias=1",
          "basic" + input + k + " mode=eval",
          "bottleneck" + input + k + core::text(" width=", channels, " stride=2"),
          "batchnorm" + input + " residual=1",
          "convbn" + input + k + " r=1 bias=1",
          "convbias" + input + k + " r=3 pad=1 act=relu residual=1 alpha1=0.5 alpha2=-2",
          "bias" + input + " act=relu",
          "layernorm" + input,
          "layernorm" + input + " mode=eval",
          "batchnorm" + input + " residual=1 mode=frozen",
          "maxpool" + input + " r=3 stride=2 pad=1; avgpool; linear k=10"};
}

}  // namespace twinfuse::test
