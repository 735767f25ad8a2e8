#include "support/op_catalogue.hpp"

#include <map>

#include "base/text.hpp"
#include "ops/decompose.hpp"
#include "passes/junctions.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

void add(const core::Program& program, std::map<std::string, core::Op>& ops) {
  for (const core::Step& step : program.steps) {
    if (!ops.emplace(core::describe(step.op), step.op).second) continue;
    if (const auto parts = core::decompose(step.op)) add(*parts, ops);
  }
}

// With plain schedules, and with the Gram form wherever that is an option.
std::vector<layers::Lowered> with_junctions_fused(const core::LayerSpec& layer, const Shape& input,
                                                  const layers::Settings& settings) {
  std::vector<layers::Lowered> results;
  for (const auto& schedules : {layers::plain_schedules(layer, settings), gram_schedules(layer, settings)}) {
    results.push_back(layers::lower(layer, input, settings, schedules));
    layers::fuse_junctions(results.back(), [](const layers::Junction& /*junction*/) { return true; });
  }
  return results;
}

}  // namespace

std::vector<layers::Schedule> gram_schedules(const core::LayerSpec& layer, const layers::Settings& settings) {
  constexpr std::size_t kLastUnit = 2;
  std::vector<layers::Schedule> schedules = layers::plain_schedules(layer, settings);
  for (layers::Schedule& schedule : schedules) {
    std::vector<int> values = schedule.values();
    if (values.size() <= kLastUnit) continue;
    values[kLastUnit] = static_cast<int>(layers::Form::kGram);
    schedule.set_values(values);
  }
  return schedules;
}

std::vector<core::Op> ops_of(const std::vector<std::string>& specs) {
  std::map<std::string, core::Op> ops;
  for (std::size_t i = 0; i < 2 * specs.size(); ++i) {
    const Spec spec = parse_spec(specs[i / 2]);
    const bool mixed = i % 2 == 0;
    const core::LayerSpec& layer = spec.layer.spec();
    const layers::Settings settings{spec.input.dtype,
                                    spec.tf32 && spec.input.dtype == DType::kF32,
                                    core::has_backward(layer),
                                    true,
                                    true,
                                    mixed};
    std::vector<layers::Schedule> schedules = layers::plain_schedules(layer, settings);
    const Shape input = core::input_shape(layer, spec.input);
    add(layers::lower(layer, input, settings, schedules).program, ops);
    for (const layers::Lowered& fused : with_junctions_fused(layer, input, settings)) add(fused.program, ops);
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
  const std::string k = core::text(" k=", channels), width = core::text(" width=", channels);
  return {
      "basic" + input + k,
      "basic" + input + k + " mode=frozen bias=1",
      "basic" + input + k + " mode=eval",
      "bottleneck" + input + k + width + " stride=2",
      "batchnorm" + input + " residual=1",
      "convbn" + input + k + " r=1 bias=1",
      "convbias" + input + k + " r=3 pad=1 act=relu residual=1 alpha1=0.5 alpha2=-2",
      "bias" + input + " act=relu",
      "layernorm" + input,
      "layernorm" + input + " mode=eval",
      "batchnorm" + input + " residual=1 mode=frozen",
      "maxpool" + input + " r=3 stride=2 pad=1; avgpool; linear k=10",
      "convbn" + input + k + " r=3 pad=1 act=relu; maxpool r=3 stride=2 pad=1",
      "convbn" + input + k + " r=1 act=relu; basic" + k + "; basic" + k,
      "bottleneck" + input + k + width + " stride=2; bottleneck" + k + width + "; bottleneck" + k + width};
}

}  // namespace twinfuse::test
