// Whole layers' backward passes: against finite differences, and with gradients left out.
#include <gmock/gmock.h>

#include "compat/lab.hpp"
#include "layers/gradient_checks.hpp"

namespace twinfuse::test {
namespace {

void expect_differences(const std::string& spec) {
  SCOPED_TRACE(spec);
  expect_finite_differences(parse_spec(spec + " dtype=f64"));
}

void expect_in_both_modes(const std::string& spec) {
  expect_differences(spec + " mode=train");
  expect_differences(spec + " mode=frozen");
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
  expect_differences("basic n=2 c=2 h=4 w=3 k=3 mode=frozen,train,frozen");
}

TEST(FiniteDifferences, Bottleneck) {
  expect_in_both_modes("bottleneck n=2 c=3 h=4 w=3 width=2 k=3");
  expect_in_both_modes("bottleneck n=2 c=2 h=5 w=4 width=4 k=3 stride=2 groups=2 dilation=2 bias=1");
  expect_differences("bottleneck n=2 c=2 h=4 w=3 width=2 k=3 mode=train,frozen,frozen,train");
}

TEST(FiniteDifferences, ConvBiasAndBias) {
  expect_differences("convbias n=2 c=2 h=4 w=3 k=3 r=3 pad=1");
  expect_differences("convbias n=2 c=2 h=4 w=3 k=3 r=1 residual=1");
  expect_differences("convbias n=2 c=2 h=4 w=3 k=3 r=1 residual=1 alpha1=0 alpha2=2");
  expect_differences(
      "convbias n=2 c=4 h=5 w=5 k=2 r=2 stride=2 pad=1 dilation=2 groups=2 act=relu residual=1 alpha1=0.5 "
      "alpha2=-1.5");
  expect_differences("bias n=2 c=3 h=2 w=2");
  expect_differences("bias n=2 c=3 h=2 w=2 act=relu");
}

TEST(FiniteDifferences, LayerNorm) {
  expect_in_both_modes("layernorm n=3 c=5");
  expect_differences("layernorm n=2 c=4 h=2 w=3 eps=0.1");
}

TEST(FiniteDifferences, PoolingAndLinear) {
  expect_differences("maxpool n=2 c=2 h=5 w=4 r=3 stride=2 pad=1");
  expect_differences("avgpool n=2 c=2 h=3 w=2");
  expect_differences("linear n=3 c=4 k=2");
  expect_differences("linear n=2 c=3 h=2 w=2 k=2 bias=0");
}

TEST(FiniteDifferences, Sequential) {
  expect_differences(
      "convbn n=3 c=1 h=6 w=6 k=2 r=3 pad=1 act=relu; maxpool r=2 stride=2; basic k=2 mode=frozen; "
      "bottleneck width=2 k=3; convbias k=4 r=1 act=relu; bias act=relu; layernorm; avgpool; linear k=2");
}

void expect_all_subsets_to_agree(const Context& context) {
  for (const char* spec :
       {"convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1 act=relu residual=1 bias=1", "basic n=2 c=2 h=4 w=3 dtype=f16",
        "basic n=2 c=2 h=4 w=3 mode=frozen bias=1", "bottleneck n=2 c=2 h=5 w=4 width=2 k=3 stride=2",
        "batchnorm n=2 c=3 h=3 w=2 act=relu residual=1", "batchnorm n=2 c=3 h=3 w=2 residual=1 mode=frozen",
        "convbias n=2 c=2 h=4 w=3 k=3 r=1 act=relu residual=1",
        "convbias n=2 c=2 h=4 w=3 k=3 r=1 act=relu residual=1 alpha1=2 alpha2=3",
        "bias n=2 c=3 h=2 w=2 act=relu", "layernorm n=3 c=5",
        "maxpool n=2 c=2 h=4 w=4 r=2; basic k=2; avgpool; linear k=3",
        "bottleneck n=2 c=8 h=4 w=4 width=2 dtype=f16; bottleneck width=2 stride=2; bottleneck width=2"}) {
    SCOPED_TRACE(spec);
    expect_subsets_to_agree(context, parse_spec(spec));
  }
}

TEST(LeftOutGradients, ChangeNoOtherWithFusedOps) {
  Lab lab(everything);
  expect_all_subsets_to_agree(lab.context());
}

TEST(LeftOutGradients, ChangeNoOtherWithDecompositions) {
  Lab lab(basic_ops);
  expect_all_subsets_to_agree(lab.context({.tune = false}));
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
