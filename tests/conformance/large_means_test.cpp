// The Gram form of a bottleneck's tail, on inputs whose mean dwarfs their spread.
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

  void expect_no_less_exact(const std::string& block) {
    const auto [on_gpu, dtype, mean] = GetParam();
    const std::string spec = core::text(block, " dtype=", to_string(dtype));
    Rig gram(on_gpu ? Context({.tune = false}) : lab_.context({.tune = false}), spec);
    ASSERT_THAT(gram.plan().report().schedules.at(0).schedule, ::testing::HasSubstr("Gram"));
    const Values x = gram.get("x");
    gram.set("x", [&, shift = mean](std::size_t i) { return x[i] + shift; });
    gram.fill("bn2.weight", 1);
    gram.fill("bn2.bias", mean);
    // The other two ReLUs stay open: one flip there would outweigh all the rounding.
    gram.fill("bn1.bias", 12);
    gram.fill("bn3.bias", 16);
    Rig plain(cpu(), spec), exact(cpu(), block + " dtype=f64");
    plain.copy_inputs(gram);
    exact.copy_inputs(gram);
    for (const Rig* rig : {&gram, &plain, &exact}) {
      rig->forward();
      rig->backward();
    }

    std::vector<std::string> names{"y", "grad.conv3.weight", "grad.bn3.weight", "bn3.running_mean"};
    // Only then does the second ReLU stay open too.
    if (mean >= 10) names.insert(names.end(), {"dx", "grad.conv2.weight", "grad.bn2.weight"});
    for (const std::string& name : names) {
      const Values right = exact.get(name);
      // Errors from earlier in the block are as large on both sides, but are not the same ones.
      EXPECT_LE(relative_error(gram.get(name), right), 1.25 * relative_error(plain.get(name), right)) << name;
    }
  }

 private:
  Lab lab_{everything};
};

TEST_P(LargeMeans, InAnIdentityBlock) { expect_no_less_exact("bottleneck n=8 c=256 h=14 w=14 width=64"); }

TEST_P(LargeMeans, InAProjectionBlock) { expect_no_less_exact("bottleneck n=8 c=64 h=14 w=14 width=64"); }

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
