// The Gram form and the squeeze-excite's shortcuts, on inputs whose mean dwarfs their spread.
#include "base/text.hpp"
#include "compat/lab.hpp"
#include "conformance/backends.hpp"

namespace twinfuse::test {
namespace {

// On the GPU or on the lab's CPU backends; the type; the mean, in standard deviations.
class LargeMeans : public ::testing::TestWithParam<std::tuple<bool, DType, int>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam())) TWINFUSE_NEED_GPU();
  }

  static int mean() { return std::get<2>(GetParam()); }
  static std::string in_type(const std::string& block, DType dtype = std::get<1>(GetParam())) {
    const std::size_t end = std::min(block.find(';'), block.size());
    return core::text(block.substr(0, end), " dtype=", to_string(dtype), block.substr(end));
  }

  Rig fused(const std::string& block) {
    return {std::get<0>(GetParam()) ? Context({.tune = false}) : lab_.context({.tune = false}),
            in_type(block)};
  }

  static void expect_no_less_exact(const Rig& rig, const std::string& block,
                                   const std::vector<std::string>& names) {
    Rig plain(cpu(), in_type(block)), exact(cpu(), in_type(block, DType::kF64));
    plain.copy_inputs(rig);
    exact.copy_inputs(rig);
    for (const Rig* each : std::initializer_list<const Rig*>{&rig, &plain, &exact}) {
      each->forward();
      each->backward();
    }
    for (const std::string& name : names) {
      const Values right = exact.get(name);
      // Errors from earlier in the block are as large on both sides, but are not the same ones.
      EXPECT_LE(relative_error(rig.get(name), right), 1.25 * relative_error(plain.get(name), right)) << name;
    }
  }

  void expect_an_exact_gram_form(const std::string& block) {
    Rig gram = fused(block);
    ASSERT_THAT(gram.plan().report().schedules.at(0).schedule, ::testing::HasSubstr("Gram"));
    const Values x = gram.get("x");
    gram.set("x", [&](std::size_t i) { return x[i] + mean(); });
    gram.fill("bn2.weight", 1);
    gram.fill("bn2.bias", mean());
    // The other two ReLUs stay open: one flip there would outweigh all the rounding.
    gram.fill("bn1.bias", 12);
    gram.fill("bn3.bias", 16);
    std::vector<std::string> names{"y", "grad.conv3.weight", "grad.bn3.weight", "bn3.running_mean"};
    // Only then does the second ReLU stay open too.
    if (mean() >= 10) names.insert(names.end(), {"dx", "grad.conv2.weight", "grad.bn2.weight"});
    expect_no_less_exact(gram, block, names);
  }

 private:
  Lab lab_{everything};
};

TEST_P(LargeMeans, InAnIdentityBlock) {
  expect_an_exact_gram_form("bottleneck n=8 c=256 h=14 w=14 width=64");
}

TEST_P(LargeMeans, InAProjectionBlock) {
  expect_an_exact_gram_form("bottleneck n=8 c=64 h=14 w=14 width=64");
}

// On noise the images' means hardly differ. On flat images, all pixels round alike.
TEST_P(LargeMeans, InASqueezeExcite) {
  constexpr std::size_t kChannels = 32, kImage = 196 * kChannels;
  const std::string block =
      "network n=16 c=32 h=14 w=14; conv name=a k=128 r=1; batchnorm name=b; avgpool; linear name=c k=128; "
      "activation name=d act=sigmoid; multiply in=b,d";
  for (const bool flat : {false, true}) {
    SCOPED_TRACE(flat ? "flat" : "noise");
    Rig rig = fused(block);
    ASSERT_THAT(core::text(rig.plan().report()), ::testing::AllOf(::testing::HasSubstr("avg_pool+relative"),
                                                                  ::testing::HasSubstr("plane_sums")));
    const Values x = rig.get("x"), dy = rig.get("dy");
    rig.set("x", [&](std::size_t i) { return x[flat ? i / kImage * kImage + i % kChannels : i] + mean(); });
    rig.set("dy", [&](std::size_t i) { return dy[i] + mean(); });
    rig.fill("b.bias", 0);
    expect_no_less_exact(rig, block,
                         {"y", "dx", "grad.a.weight", "grad.b.weight", "grad.b.bias", "grad.c.weight"});
  }
}

INSTANTIATE_TEST_SUITE_P(On, LargeMeans,
                         ::testing::Combine(::testing::Bool(), ::testing::Values(DType::kF16, DType::kBF16),
                                            ::testing::Values(3, 20)),
                         [](const auto& each) {
                           return core::text(std::get<0>(each.param) ? "auto_" : "reference_",
                                             to_string(std::get<1>(each.param)), "_",
                                             std::get<2>(each.param));
                         });

}  // namespace
}  // namespace twinfuse::test
