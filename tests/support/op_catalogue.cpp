#include "support/op_catalogue.hpp"

#include <map>

#include "base/text.hpp"
#include "network/shapes.hpp"
#include "ops/decompose.hpp"
#include "passes/fusions.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

void add(const core::Program& program, std::map<std::string, core::Op>& ops) {
  for (const core::Step& step : program.steps) {
    if (!ops.emplace(core::describe(step.op), step.op).second) continue;
    if (const auto parts = core::decompose(step.op)) add(*parts, ops);
  }
}

// As it is, with the fusions within its members, and with all.
void add_with_fusions(const layers::Lowered& lowered, bool also_across,
                      std::map<std::string, core::Op>& ops) {
  add(lowered.program, ops);
  for (const bool across : {false, also_across}) {
    layers::Lowered fused = lowered;
    layers::fuse(fused, across, [](const layers::Fusion& /*fusion*/) { return true; });
    add(fused.program, ops);
  }
}

}  // namespace

std::vector<layers::Forms> gram_forms(const core::Network& network, const layers::Settings& settings) {
  constexpr std::size_t kLastNorm = 2;
  std::vector<layers::Forms> forms = layers::plain_forms(network, settings);
  for (layers::Forms& each : forms) {
    std::vector<int> values = each.values();
    if (values.size() <= kLastNorm) continue;
    values[kLastNorm] = static_cast<int>(layers::Form::kGram);
    each.set_values(values);
  }
  return forms;
}

std::vector<core::Op> ops_of(const std::vector<std::string>& specs) {
  std::map<std::string, core::Op> ops;
  for (std::size_t i = 0; i < 2 * specs.size(); ++i) {
    const Spec spec = parse_spec(specs[i / 2]);
    const core::Network& network = spec.layer.network();
    const layers::Settings settings{.dtype = spec.input.dtype,
                                    .tf32 = spec.tf32 && spec.input.dtype == DType::kF32,
                                    .backward = core::has_backward(network),
                                    .mixed = i % 2 == 0};
    std::vector<layers::Forms> forms = layers::plain_forms(network, settings);
    const Shape input = core::input_shape(network, spec.input);
    for (const auto& each : {forms, gram_forms(network, settings)})
      add_with_fusions(layers::lower(network, input, settings, each), true, ops);
    if (forms.size() != 1) continue;
    // No op depends on more than two knobs.
    for (int round = 0; round < 2; ++round) {
      for (const layers::Forms& from : std::vector(forms)) {
        for (std::size_t knob = 0; knob < from.knob_count(); ++knob) {
          for (const layers::Forms& variant : from.variants(knob)) forms.push_back(variant);
        }
      }
    }
    for (const layers::Forms& each : forms)
      add_with_fusions(layers::lower(network, input, settings, {each}), false, ops);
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
