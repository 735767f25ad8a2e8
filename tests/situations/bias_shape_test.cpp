// Conv + bias + activation with a bias shaped like the output, and then with that mended.
#include "situations/situation.hpp"

namespace twinfuse::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;

constexpr int kChannels = 16;
constexpr const char* kBiasSpec = "convbias n=2 c=8 h=6 w=5 k=16 r=3 pad=1 act=relu dtype=f16";

auto explains_the_bias() {
  return AllOf(HasSubstr("conv.bias"), HasSubstr("one value per output channel"), HasSubstr("goes in z"));
}

class BiasShape : public OnBackend {};

TEST_P(BiasShape, LikeTheOutputIsAnErrorThatPointsToZ) {
  const Context shared = context();
  Rig rig(shared, kBiasSpec);
  rig.fill("y", 7);
  const Buffer full = shared.allocate(element_count(rig.plan().output_shape()) * sizeof(float));
  // In twinfuse's order, and in cuDNN's and PyTorch's.
  for (const Shape& shape : {Shape{2, 6, 5, kChannels}, Shape{2, kChannels, 6, 5}}) {
    rig.parameters.at(1) = {full.data(), DType::kF32, shape};
    EXPECT_THAT(error_of(ErrorCode::kInvalidArgument, [&] { rig.forward(); }), explains_the_bias());
  }
  EXPECT_THAT(rig.get("y"), Each(7));
}

TEST_P(BiasShape, LikeTheOutputInAFileIsTheSameError) {
  const Spec spec = parse_spec(kBiasSpec);
  TensorFile inputs = generate_inputs(spec);
  inputs.tensors.at("conv.bias") = inputs.tensors.at("dy");
  EXPECT_THAT(error_of(ErrorCode::kInvalidArgument, [&] { run_layer(context(), spec, inputs); }),
              explains_the_bias());
}

// Small integers and halves, so that every backend is exact. The convolution sums 8 ones.
TEST_P(BiasShape, AFullTensorWorksInZ) {
  const auto z = [](std::size_t i) { return static_cast<double>(i % 7) - 3; };
  const auto bias = [](std::size_t i) { return static_cast<double>(i % kChannels) / 2 - 8; };
  for (const bool relu : {true, false}) {
    Rig rig(context(),
            std::string("convbias n=2 c=8 h=6 w=5 k=16 r=1 residual=1 alpha1=0.5 alpha2=2 dtype=f16 act=") +
                (relu ? "relu" : "none"));
    rig.fill("x", 1);
    rig.fill("conv.weight", 1);
    rig.set("conv.bias", bias);
    rig.set("z", z);
    rig.forward();
    Values right(element_count(rig.plan().output_shape()));
    for (std::size_t i = 0; i < right.size(); ++i) {
      const double sum = 0.5 * 8 + 2 * z(i) + bias(i);
      right[i] = relu ? std::max(sum, 0.0) : sum;
    }
    EXPECT_EQ(rig.get("y"), right) << (relu ? "ReLU" : "identity");
  }
}

TEST_P(BiasShape, OnePerChannelIsRightWithReluAndIdentity) {
  for (const char* options : {"act=relu dtype=f16", "act=none dtype=f16", "act=relu residual=1 dtype=f32",
                              "act=none residual=1 dtype=f32"})
    expect_right(GetParam(), std::string("convbias n=2 c=8 h=6 w=5 k=16 r=3 pad=1 ") + options);
}

TWINFUSE_ON_EVERY_BACKEND(BiasShape);

}  // namespace
}  // namespace twinfuse::test
