#include "layers/gradient_checks.hpp"

#include <cmath>
#include <cstring>
#include <numeric>

#include "network/partition.hpp"
#include "reference/backend.hpp"

namespace twinfuse::test {

void expect_finite_differences(const Spec& spec, std::size_t most) {
  constexpr double kStep = 1e-6;
  Rig rig(reference_context(), spec, {});
  rig.forward();
  rig.backward();
  const std::vector<core::Terminal> terminals = core::terminals(spec.layer.network());
  for (const auto& [name, gradient] : rig.results()) {
    if (name != "dx" && name != "dz" && !name.starts_with("grad.")) continue;
    const std::string input = name.substr(name.starts_with("grad.") ? 5 : 1);
    const Values values = rig.get(input);
    const auto loss = [&](std::size_t i, double step) {
      Values moved = values;
      moved[i] += step;
      rig.set(input, moved);
      rig.forward();
      double sum = 0;
      for (const core::Terminal& terminal : terminals) {
        if (!terminal.is_output()) continue;
        const Values y = rig.get(terminal.name), dy = rig.get(terminal.gradient_name);
        sum = std::inner_product(y.begin(), y.end(), dy.begin(), sum);
      }
      return sum;
    };
    for (std::size_t i = 0; i < values.size(); i += 1 + values.size() / most) {
      const double slope = (loss(i, kStep) - loss(i, -kStep)) / (2 * kStep);
      ASSERT_NEAR(gradient[i], slope, 1e-6 * (1 + std::abs(slope))) << name << " at " << i;
    }
    rig.set(input, values);
  }
}

void expect_subsets_to_agree(const Context& context, const Spec& spec) {
  constexpr double kUntouched = 7;
  Rig rig(context, spec, {});
  rig.forward();
  rig.backward();
  auto right = rig.results();
  std::erase_if(right, [](const auto& each) {
    return each.first == "y" || each.first.starts_with("out") ||
           each.first.find("running") != std::string::npos;
  });

  const auto expect_only = [&](const std::function<bool(const std::string&)>& wanted) {
    BackwardArgs args = rig.backward_args();
    std::vector<TensorView> gradients = rig.gradients;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (!wanted("grad." + rig.plan().parameters()[i].name)) gradients[i] = {};
    }
    args.gradients = gradients;
    if (!wanted("dx")) args.dx = {};
    if (!wanted("dz")) args.dz = {};
    std::vector<TensorView> more(args.more_input_gradients.begin(), args.more_input_gradients.end());
    for (std::size_t i = 0; i < more.size(); ++i) {
      if (!wanted("grad." + rig.plan().more_inputs()[i].name)) more[i] = {};
    }
    args.more_input_gradients = more;
    for (const auto& each : right) rig.fill(each.first, kUntouched);
    // What the last call left there could stand in for a step that was wrongly skipped.
    std::memset(args.workspace.data, 0xff, args.workspace.bytes);
    ASSERT_NO_THROW(rig.plan().backward(args));
    for (const auto& [name, values] : right) {
      EXPECT_EQ(rig.get(name), wanted(name) ? values : Values(values.size(), kUntouched)) << name;
    }
  };
  for (const auto& each : right) {
    SCOPED_TRACE(each.first);
    expect_only([&](const std::string& name) { return name == each.first; });
    expect_only([&](const std::string& name) { return name != each.first; });
  }
}

std::map<std::string, Values> run_in_f64(const Spec& spec, const layers::Lowered& lowered) {
  std::vector<Values> tensors;
  tensors.reserve(lowered.program.tensor_bytes.size());
  for (const std::size_t bytes : lowered.program.tensor_bytes) tensors.emplace_back(bytes, NAN);
  std::map<std::string, core::TensorId> inputs, outputs;
  for (const core::Terminal& terminal : core::terminals(core::partitioned(spec.layer.network()))) {
    const layers::Crossing& crossing = lowered.crossings.at(terminal.node);
    (terminal.is_output() ? outputs : inputs)[terminal.name] = crossing.value.tensor;
    (terminal.is_output() ? inputs : outputs)[terminal.gradient_name] = crossing.gradient.tensor;
  }
  const std::vector<ParameterInfo> parameters = spec.layer.parameters();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const std::string& name = parameters[i].name;
    inputs[name] = lowered.parameters[i];
    outputs[name] = parameters[i].trainable() ? lowered.gradients[i] : lowered.parameters[i];
  }
  for (const auto& [name, tensor] : generate_inputs(spec).tensors) {
    std::ranges::copy(tensor.values(), tensors[inputs.at(name)].begin());
    if (name.ends_with("bn2.bias")) tensors[inputs.at(name)][0] = 5;  // So that one channel has a pivot.
  }
  for (const core::Step& step : lowered.program.steps) {
    core::Op op = step.op;
    op.dtype = DType::kF64;
    op.half_scale = false;
    core::Args args;
    for (const core::PortInfo& info : core::ports(op)) {
      if (!info.transient) args[info.port] = tensors[step.tensors[info.port]].data();
    }
    reference::make_backend()->offer(op, false).candidates.at(0).build().plan->run(args, nullptr, nullptr);
  }
  std::map<std::string, Values> results;
  for (const auto& [name, tensor] : outputs) {
    if (tensor == core::kNoTensor) continue;
    std::erase_if(results[name] = tensors[tensor], [](double value) { return std::isnan(value); });
  }
  return results;
}

}  // namespace twinfuse::test
