// Whole layers' backward passes: against finite differences, in every schedule, and with gradients left out.
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "base/numeric.hpp"
#include "compat/lab.hpp"
#include "passes/junctions.hpp"
#include "reference/backend.hpp"
#include "support/op_catalogue.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

// For the loss sum(y * dy), whose gradients are what backward gives.
void expect_finite_differences(const std::string& spec) {
  constexpr double kStep = 1e-6;
  SCOPED_TRACE(spec);
  Rig rig(reference_context(), spec + " dtype=f64");
  rig.forward();
  rig.backward();
  const Values dy = rig.get("dy");
  for (const auto& [name, gradient] : rig.results()) {
    if (name != "dx" && name != "dz" && !name.starts_with("grad.")) continue;
    const std::string input = name.substr(name.starts_with("grad.") ? 5 : 1);
    const Values values = rig.get(input);
    const auto loss = [&](std::size_t i, double step) {
      Values moved = values;
      moved[i] += step;
      rig.set(input, moved);
      rig.forward();
      const Values y = rig.get("y");
      return std::inner_product(y.begin(), y.end(), dy.begin(), 0.0);
    };
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double slope = (loss(i, kStep) - loss(i, -kStep)) / (2 * kStep);
      ASSERT_NEAR(gradient[i], slope, 1e-6 * (1 + std::abs(slope))) << name << " at " << i;
    }
    rig.set(input, values);
  }
}

void expect_in_both_modes(const std::string& spec) {
  expect_finite_differences(spec + " mode=train");
  expect_finite_differences(spec + " mode=frozen");
}

TEST(FiniteDifferences, ConvBn) {
  expect_in_both_modes("convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1");
  expect_in_both_modes("convbn n=2 c=2 h=5 w=4 k=3 r=3 stride=2 pad=1 act=relu residual=1");
  expect_in_both_modes("convbn n=2 c=4 h=5 w=4 k=2 r=2 s=3 pad=0,1,2,1 dilation=2 groups=2 bias=1 act=relu");
}

TEST(FiniteDifferences, BatchNorm) {
  for (const char* options : {"", " act=relu", " residual=1", " act=relu residual=1"}) {
    expect_in_both_modes(std::string("batchnorm n=2 c=3 h=3 w=2") + options);
  }
}

TEST(FiniteDifferences, BasicBlock) {
  expect_in_both_modes("basic n=2 c=2 h=4 w=3");
  expect_in_both_modes("basic n=2 c=2 h=5 w=4 k=3 stride=2");
  expect_in_both_modes("basic n=2 c=2 h=4 w=4 k=4 r=3 s=1 dilation=2 groups=2 bias=1");
  expect_finite_differences("basic n=2 c=2 h=4 w=3 k=3 mode=frozen,train,frozen");
}

TEST(FiniteDifferences, Bottleneck) {
  expect_in_both_modes("bottleneck n=2 c=3 h=4 w=3 width=2 k=3");
  expect_in_both_modes("bottleneck n=2 c=2 h=5 w=4 width=4 k=3 stride=2 groups=2 dilation=2 bias=1");
  expect_finite_differences("bottleneck n=2 c=2 h=4 w=3 width=2 k=3 mode=train,frozen,frozen,train");
}

TEST(FiniteDifferences, ConvBiasAndBias) {
  expect_finite_differences("convbias n=2 c=2 h=4 w=3 k=3 r=3 pad=1");
  expect_finite_differences("convbias n=2 c=2 h=4 w=3 k=3 r=1 residual=1");
  expect_finite_differences("convbias n=2 c=2 h=4 w=3 k=3 r=1 residual=1 alpha1=0 alpha2=2");
  expect_finite_differences(
      "convbias n=2 c=4 h=5 w=5 k=2 r=2 stride=2 pad=1 dilation=2 groups=2 act=relu residual=1 alpha1=0.5 "
      "alpha2=-1.5");
  expect_finite_differences("bias n=2 c=3 h=2 w=2");
  expect_finite_differences("bias n=2 c=3 h=2 w=2 act=relu");
}

TEST(FiniteDifferences, LayerNorm) {
  expect_in_both_modes("layernorm n=3 c=5");
  expect_finite_differences("layernorm n=2 c=4 h=2 w=3 eps=0.1");
}

TEST(FiniteDifferences, PoolingAndLinear) {
  expect_finite_differences("maxpool n=2 c=2 h=5 w=4 r=3 stride=2 pad=1");
  expect_finite_differences("avgpool n=2 c=2 h=3 w=2");
  expect_finite_differences("linear n=3 c=4 k=2");
  expect_finite_differences("linear n=2 c=3 h=2 w=2 k=2 bias=0");
}

TEST(FiniteDifferences, Sequential) {
  expect_finite_differences(
      "convbn n=3 c=1 h=6 w=6 k=2 r=3 pad=1 act=relu; maxpool r=2 stride=2; basic k=2 mode=frozen; "
      "bottleneck width=2 k=3; convbias k=4 r=1 act=relu; bias act=relu; layernorm; avgpool; linear k=2");
}

// Runs the program with every op in f64, so that schedules for 16 bits can be compared beyond their rounding.
std::map<std::string, Values> run_in_f64(const Spec& spec, const layers::Lowered& lowered) {
  std::vector<Values> tensors;
  tensors.reserve(lowered.program.tensor_bytes.size());
  for (const std::size_t bytes : lowered.program.tensor_bytes) tensors.emplace_back(bytes, NAN);
  std::map<std::string, core::TensorId> inputs{{"x", lowered.x}, {"z", lowered.z}, {"dy", lowered.dy}};
  std::map<std::string, core::TensorId> outputs{{"y", lowered.y}, {"dx", lowered.dx}, {"dz", lowered.dz}};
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
    for (const core::PortInfo& info : core::ports(op))
      args[info.port] = tensors[step.tensors[info.port]].data();
    reference::make_backend()->offer(op, false).candidates.at(0).build().plan->run(args, nullptr, nullptr);
  }
  std::map<std::string, Values> results;
  for (const auto& [name, tensor] : outputs) {
    if (tensor == core::kNoTensor) continue;
    std::erase_if(results[name] = tensors[tensor], [](double value) { return std::isnan(value); });
  }
  return results;
}

void expect_all_schedules_to_agree(const std::string& text) {
  SCOPED_TRACE(text);
  const Spec spec = parse_spec(text);
  const core::LayerSpec& layer = spec.layer.spec();
  const layers::Settings settings{spec.input.dtype, false, core::has_backward(layer), true, true, true};
  const auto results = [&](const layers::Schedule& schedule) {
    return run_in_f64(spec, layers::lower(layer, core::input_shape(layer, spec.input), settings, {schedule}));
  };
  std::vector<layers::Schedule> all = layers::plain_schedules(layer, settings);
  for (std::size_t knob = 0; knob < all.at(0).knob_count(); ++knob) {
    for (const layers::Schedule& from : std::vector(all)) {
      for (const layers::Schedule& variant : from.variants(knob)) all.push_back(variant);
    }
  }
  EXPECT_GT(all.size(), 1U);
  const auto plain = results(all.front());
  for (const layers::Schedule& schedule : all) {
    for (const auto& [name, values] : results(schedule)) {
      ASSERT_FALSE(values.empty()) << name;
      ASSERT_THAT(values, testing::Pointwise(testing::DoubleNear(1e-9), plain.at(name)))
          << name << " with " << schedule.describe(layer);
    }
  }
}

TEST(Schedules, AllGiveThePlainOnesResults) {
  for (const char* spec :
       {"convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1 act=relu residual=1 bias=1 dtype=f16",
        "convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1 act=relu residual=1 bias=1 mode=frozen dtype=f16",
        "batchnorm n=2 c=3 h=3 w=2 act=relu dtype=f16", "batchnorm n=2 c=3 h=3 w=2 residual=1 dtype=bf16",
        "basic n=2 c=2 h=4 w=3 dtype=f16", "basic n=2 c=2 h=5 w=4 k=3 stride=2 bias=1 dtype=f16",
        "basic n=2 c=2 h=4 w=3 k=3 mode=frozen bias=1", "basic n=2 c=2 h=4 w=3 k=3 mode=eval dtype=f16",
        "basic n=2 c=2 h=4 w=3 k=3 mode=train,train,frozen dtype=f16",
        "basic n=2 c=2 h=4 w=3 k=3 mode=frozen,frozen,train dtype=f16",
        "bottleneck n=2 c=2 h=5 w=4 width=4 k=3 stride=2 groups=2",
        "bottleneck n=2 c=2 h=3 w=2 width=2 k=3 bias=1 dtype=bf16",
        "bottleneck n=2 c=3 h=3 w=2 width=2 k=3 dtype=bf16"}) {
    expect_all_schedules_to_agree(spec);
  }
}

// Fuses every subset of the junctions. Returns how many there are when all are fused.
int expect_junctions_to_change_nothing(const std::string& text, bool gram) {
  SCOPED_TRACE(text);
  const Spec spec = parse_spec(text);
  const core::LayerSpec& layer = spec.layer.spec();
  const Shape input = core::input_shape(layer, spec.input);
  const layers::Settings settings{.dtype = spec.input.dtype, .mixed = true};
  const std::vector<layers::Schedule> plain = layers::plain_schedules(layer, settings);
  const auto right = run_in_f64(spec, layers::lower(layer, input, settings, plain));
  int most = 0;
  for (unsigned apart = 0; apart < 1U << most; ++apart) {
    layers::Lowered lowered =
        layers::lower(layer, input, settings, gram ? gram_schedules(layer, settings) : plain);
    int asked = 0;
    layers::fuse_junctions(lowered, [&](const layers::Junction&) { return ((apart >> asked++) & 1U) == 0; });
    most = std::max(most, asked);
    for (const auto& [name, values] : run_in_f64(spec, lowered))
      EXPECT_THAT(values, testing::Pointwise(testing::DoubleNear(1e-9), right.at(name)))
          << name << ", " << apart;
  }
  return most;
}

TEST(Junctions, ChangeNoResult) {
  const std::string stem = "convbn n=2 c=1 h=9 w=8 k=3 r=3 pad=1 act=relu dtype=f16";
  const std::string bottlenecks =
      "; bottleneck width=2 k=4; bottleneck width=2 k=4; bottleneck width=2 k=5 stride=2";
  EXPECT_EQ(expect_junctions_to_change_nothing(stem + "; basic; basic k=4 stride=2; basic", false), 3);
  EXPECT_EQ(expect_junctions_to_change_nothing(stem + "; maxpool r=3 stride=2 pad=1" + bottlenecks, false),
            4);
  // The first block's projection gives its sums in a junction of their own.
  EXPECT_EQ(expect_junctions_to_change_nothing(stem + "; maxpool r=3 stride=2 pad=1" + bottlenecks, true), 5);
  EXPECT_EQ(
      expect_junctions_to_change_nothing(
          "bottleneck n=2 c=3 h=3 w=2 width=2 k=3 dtype=f16; bottleneck width=2 k=3; bottleneck width=2 k=3",
          true),
      2);
}

// Asks for each gradient alone, and for all but each.
void expect_subsets_to_agree(const Context& context, const std::string& spec) {
  constexpr double kUntouched = 7;
  SCOPED_TRACE(spec);
  Rig rig(context, spec);
  rig.forward();
  rig.backward();
  auto right = rig.results();
  std::erase_if(right, [](const auto& each) {
    return each.first == "y" || each.first.find("running") != std::string::npos;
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

void expect_subsets_to_agree(const Context& context) {
  for (const char* spec :
       {"convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1 act=relu residual=1 bias=1", "basic n=2 c=2 h=4 w=3 dtype=f16",
        "basic n=2 c=2 h=4 w=3 mode=frozen bias=1", "bottleneck n=2 c=2 h=5 w=4 width=2 k=3 stride=2",
        "batchnorm n=2 c=3 h=3 w=2 act=relu residual=1", "batchnorm n=2 c=3 h=3 w=2 residual=1 mode=frozen",
        "convbias n=2 c=2 h=4 w=3 k=3 r=1 act=relu residual=1",
        "convbias n=2 c=2 h=4 w=3 k=3 r=1 act=relu residual=1 alpha1=2 alpha2=3",
        "bias n=2 c=3 h=2 w=2 act=relu", "layernorm n=3 c=5",
        "maxpool n=2 c=2 h=4 w=4 r=2; basic k=2; avgpool; linear k=3",
        "bottleneck n=2 c=8 h=4 w=4 width=2 dtype=f16; bottleneck width=2 stride=2; bottleneck width=2"}) {
    expect_subsets_to_agree(context, spec);
  }
}

TEST(LeftOutGradients, ChangeNoOtherWithFusedOps) {
  Lab lab(everything);
  expect_subsets_to_agree(lab.context());
}

TEST(LeftOutGradients, ChangeNoOtherWithDecompositions) {
  Lab lab(basic_ops);
  expect_subsets_to_agree(lab.context({.tune = false}));
}

TEST(LeftOutGradients, CostNoWork) {
  Lab lab(basic_ops);
  const Rig rig(lab.context({.tune = false}), "convbn n=2 c=2 h=4 w=3 k=3 r=3 mode=frozen");
  rig.forward();
  BackwardArgs no_dx = rig.backward_args(), only_dx = rig.backward_args();
  no_dx.dx = {};
  only_dx.gradients = {};
  const auto runs = [&](const BackwardArgs& args, const char* op) {
    lab.forget();
    rig.plan().backward(args);
    return lab.count(Lab::Event::kRun, op);
  };
  EXPECT_EQ(runs(no_dx, "data_grad"), 0);
  EXPECT_EQ(runs(no_dx, "weight_grad"), 1);
  EXPECT_EQ(runs(only_dx, "data_grad"), 1);
  EXPECT_EQ(runs(only_dx, "weight_grad") + runs(only_dx, "bn_sums"), 0);
}

}  // namespace
}  // namespace twinfuse::test
