// Whole layers on every backend: op by op against another backend, and all together against f64.
#include "base/text.hpp"
#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

class Layers : public ::testing::TestWithParam<std::tuple<BackendChoice, DType>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) != BackendChoice::kReference) TWINFUSE_NEED_GPU();
  }

  // `rest` follows the first layer, which takes the type.
  static void expect_right(const std::string& first, const std::string& rest = "") {
    const auto [backend, dtype] = GetParam();
    const Spec spec = parse_spec(core::text(first, " dtype=", to_string(dtype), rest));
    const LayerCheck check = check_layer(spec, generate_inputs(spec), {{backend}, {.tune = false}});
    EXPECT_TRUE(check.passed) << check;
    EXPECT_GT(check.backends.at(0).ops.comparisons, 0);
    EXPECT_EQ(check.backends.at(0).ops.skipped, 0) << check;
  }
};

TEST_P(Layers, ConvBn) {
  expect_right("convbn n=4 c=32 h=10 w=10 k=32 r=3 pad=1");
  expect_right("convbn n=4 c=32 h=10 w=10 k=32 r=3 pad=1 act=relu");
  expect_right("convbn n=4 c=32 h=10 w=10 k=32 r=3 pad=1 act=relu residual=1");
}

TEST_P(Layers, BasicBlocks) {
  expect_right("basic n=4 c=32 h=10 w=10");
  expect_right("basic n=4 c=16 h=19 w=19 k=32 stride=2");
}

TEST_P(Layers, Bottlenecks) {
  expect_right("bottleneck n=4 c=128 h=10 w=10 width=32");
  expect_right("bottleneck n=4 c=32 h=10 w=10 width=32");
  expect_right("bottleneck n=4 c=64 h=20 w=20 width=32 stride=2");
}

TEST_P(Layers, OddChannelsInsideABlock) {
  expect_right("bottleneck n=4 c=64 h=10 w=10 width=35 k=64");
  expect_right("bottleneck n=1 c=1 h=6 w=5 width=63 k=19 tf32=0");
}

TEST_P(Layers, FrozenEvalAndMixedModes) {
  for (const char* mode : {"frozen", "eval", "frozen,train,frozen"}) {
    expect_right(core::text("basic n=4 c=16 h=19 w=19 k=32 stride=2 mode=", mode));
  }
}

TEST_P(Layers, GeneralBlocks) {
  expect_right("bottleneck n=4 c=64 h=11 w=9 width=64 k=128 groups=32 stride=2");
  expect_right("basic n=4 c=32 h=10 w=10 r=2 s=3 dilation=1,2 groups=32 bias=1");
}

TEST_P(Layers, ConvBiasAndBias) {
  expect_right("convbias n=4 c=32 h=10 w=10 k=32 r=3 pad=1 act=relu residual=1");
  expect_right("convbias n=4 c=3 h=10 w=10 k=5 r=1 s=7 pad=0,3 residual=1 alpha1=0.5 alpha2=-2");
  expect_right("bias n=4 c=32 h=10 w=10 act=relu");
}

TEST_P(Layers, LayerNorm) {
  expect_right("layernorm n=40 c=256");
  expect_right("layernorm n=2 c=35 h=5 w=4 mode=eval");
}

TEST_P(Layers, BlocksInARow) {
  expect_right("bottleneck n=3 c=64 h=11 w=11 width=64 k=128", "; bottleneck width=64 k=128; basic; basic");
}

TEST_P(Layers, ASmallNetwork) {
  expect_right("convbn n=4 c=3 h=40 w=40 k=32 r=7 stride=2 pad=3 act=relu",
               "; maxpool r=3 stride=2 pad=1; basic; batchnorm; avgpool; linear k=10");
}

INSTANTIATE_TEST_SUITE_P(On, Layers, ::testing::Combine(kEveryBackend, kEveryType), [](const auto& each) {
  return core::text(to_string(std::get<0>(each.param)), "_", to_string(std::get<1>(each.param)));
});

}  // namespace
}  // namespace twinfuse::test
