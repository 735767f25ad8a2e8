// The portable Gram kernels, on integers whose sums are exact, and on a workspace that is not blank.
#include <cmath>
#include <random>

#include "base/numeric.hpp"
#include "conformance/portable_kernels.hpp"

namespace twinfuse::test {
namespace {

using enum core::Port;

// Rows of small integers, which repeat.
class Sample {
 public:
  Sample(const core::Op& op, int seed) : op_(op), values_(kPeriod * op.shape.c) {
    std::seed_seq sequence{seed};
    std::mt19937 random(sequence);
    for (int& value : values_) value = static_cast<int>(random() % 9) - 3;
  }

  std::vector<std::uint16_t> x() const {
    std::vector<std::uint16_t> x(op_.shape.rows() * op_.shape.c);
    for (std::size_t i = 0; i < x.size(); ++i) {
      if (i < values_.size())
        core::store(x.data(), op_.dtype, static_cast<std::int64_t>(i), static_cast<double>(values_[i]));
      else
        x[i] = x[i - values_.size()];
    }
    return x;
  }

  // The matrix, and then the column sums.
  std::vector<float> results() const {
    const std::int64_t channels = op_.shape.c;
    std::vector<float> results((channels + 1) * channels);
    for (std::int64_t row = 0; row < kPeriod; ++row) {
      const std::int64_t count = (op_.shape.rows() - row + kPeriod - 1) / kPeriod;
      const int* const own = &values_[row * channels];
      for (std::int64_t i = 0; i < std::ssize(results); ++i) {
        const int left = i / channels < channels ? own[i / channels] : 1;
        results[i] += static_cast<float>(count * left * own[i % channels]);
      }
    }
    return results;
  }

 private:
  static constexpr std::int64_t kPeriod = 251;

  core::Op op_;
  std::vector<int> values_;
};

// One plan's runs. They share a workspace, which starts as zeros.
class Runs {
 public:
  Runs(core::Device& device, const core::Op& op, const core::Candidate& candidate)
      : device_(device),
        channels_(op.shape.c),
        plan_(candidate.build().plan),
        x_(device.allocate(2 * op.shape.rows() * channels_)),
        results_(device.allocate(sizeof(float) * (channels_ + 1) * channels_)),
        workspace_(device.allocate(plan_->workspace_bytes())) {
    device.fill(workspace_.data(), 0, workspace_.bytes(), nullptr);
  }

  std::vector<float> on(const std::vector<std::uint16_t>& x) const {
    core::Args args;
    args[kX] = x_.data();
    args[kProducts] = results_.data();
    args[kSums] = static_cast<float*>(results_.data()) + channels_ * channels_;
    device_.copy(x_.data(), x.data(), x_.bytes(), nullptr);
    device_.fill(results_.data(), 1, results_.bytes(), nullptr);
    plan_->run(args, workspace_.data(), nullptr);
    std::vector<float> results(results_.bytes() / sizeof(float));
    device_.copy(results.data(), results_.data(), results_.bytes(), nullptr);
    return results;
  }

 private:
  core::Device& device_;
  std::int64_t channels_;
  std::shared_ptr<const core::Plan> plan_;
  Buffer x_, results_, workspace_;
};

class GramMatrix : public OnPortableKernels, public ::testing::WithParamInterface<DType> {
 protected:
  // Returns the number of kernels.
  int expect_exact(std::int64_t rows, std::int64_t channels) const {
    const core::Op op{.kind = core::OpKind::kProducts,
                      .shape = {rows, 1, 1, channels, channels},
                      .dtype = GetParam(),
                      .gram = true};
    int kernels = 0;
    for (const core::Candidate& each : candidates(op)) {
      if (!each.name.starts_with("pointwise Gram")) continue;
      SCOPED_TRACE(core::text(core::describe(op), ": ", each.name));
      const Runs runs(device(), op, each);
      for (const Sample& sample : {Sample(op, 1), Sample(op, 2)})
        EXPECT_EQ(runs.on(sample.x()), sample.results());
      // A blank is a NaN too, so a kernel that waited for a number would never end.
      const std::vector<float> spoiled = runs.on(std::vector<std::uint16_t>(rows * channels, 0xffff));
      EXPECT_TRUE(std::ranges::all_of(spoiled, [](float value) { return std::isnan(value); }));
      ++kernels;
    }
    return kernels;
  }
};

TEST_P(GramMatrix, IsExactInTwoLaunches) {
  for (const int channels : {8, 40, 64, 72, 128}) {
    for (const int rows : {1, 1777}) EXPECT_EQ(expect_exact(rows, channels), 1);
  }
  EXPECT_EQ(expect_exact(300007, 56), 1);
}

// On an H100, a block of the first shape blanks its part before its first step.
TEST_P(GramMatrix, IsExactInOneLaunchToo) {
  EXPECT_EQ(expect_exact(74001, 88), 2);
  EXPECT_EQ(expect_exact(200003, 128), 2);
}

INSTANTIATE_TEST_SUITE_P(In, GramMatrix, ::testing::Values(DType::kF16, DType::kBF16),
                         [](const auto& each) { return std::string(to_string(each.param)); });

}  // namespace
}  // namespace twinfuse::test
