// The statistics that the portable convolutions take, on channels whose mean dwarfs their spread.
#include <random>

#include "base/numeric.hpp"
#include "conformance/portable_kernels.hpp"

namespace twinfuse::test {
namespace {

using enum core::Port;

// 255 uses every bit of a bf16, and 256 has the next exponent.
double flat_value(std::int64_t channel, std::uint32_t random) {
  const bool rare = random % 4096 == 0;
  switch (channel % 5) {
    case 0:
      return 255;
    case 1:
      return 254 + random % 3;
    case 2:
      return rare ? 254 : 255;
    case 3:
      return rare ? 0.001 : 255;
    default:
      return rare ? 4096 : 255;
  }
}

// The filter passes x on unchanged.
void fill(const core::Problem& problem) {
  const core::Geometry& g = problem.op.shape;
  const std::int64_t group = g.c / g.groups, taps = std::int64_t{g.r} * g.s;
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  for (std::int64_t i = 0; i < g.rows() * g.c; ++i)
    core::store(problem.in[kX], problem.op.dtype, i, flat_value(i % g.c, random()));
  for (std::int64_t i = 0; i < g.k * taps * group; ++i) {
    const bool passes = i / group % taps == taps / 2 && i % group == i / group / taps % group;
    core::store(problem.in[kW], problem.op.dtype, i, passes ? 1.0 : 0.0);
  }
}

void expect_exact_moments(const core::Problem& problem) {
  const core::Geometry& g = problem.op.shape;
  for (std::int64_t c = 0; c < g.c; ++c) {
    const auto x = [&](std::int64_t row) {
      return core::load(problem.in[kX], problem.op.dtype, row * g.c + c);
    };
    double sum = 0, squares = 0;
    for (std::int64_t row = 0; row < g.rows(); ++row) sum += x(row);
    const double mean = sum / static_cast<double>(g.rows());
    for (std::int64_t row = 0; row < g.rows(); ++row) squares += (x(row) - mean) * (x(row) - mean);
    EXPECT_NEAR(problem.out.as<float>(kMoment1)[c], mean, 1e-7 * mean) << "channel " << c;
    EXPECT_NEAR(problem.out.as<float>(kMoment2)[c], squares, 1e-4 * squares) << "channel " << c;
  }
}

bool takes_long_sums(const core::Candidate& each) {
  return each.name.starts_with("line-buffer") || each.name.starts_with("pointwise");
}

class FlatStatistics : public OnPortableKernels, public ::testing::WithParamInterface<DType> {};

// On an H100 a thread has over 258 rows, whose squares f32 could not sum exactly in one run.
TEST_P(FlatStatistics, KeepTheirVariance) {
  for (const core::Geometry& g : {core::Geometry{12000, 29, 2, 32, 32, 3, 3, 1, 1, 1, 1, 1, 1},
                                  core::Geometry{6000, 29, 2, 64, 64, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 8},
                                  core::Geometry{3000, 29, 27, 8, 8}}) {
    const core::Op op{.kind = core::OpKind::kConvForward,
                      .shape = g,
                      .dtype = GetParam(),
                      .epilogue = {.moments = core::Moments::kCentred}};
    run_each(op, fill, takes_long_sums, expect_exact_moments);
  }
}

INSTANTIATE_TEST_SUITE_P(In, FlatStatistics, ::testing::Values(DType::kF16, DType::kBF16),
                         [](const auto& each) { return std::string(to_string(each.param)); });

}  // namespace
}  // namespace twinfuse::test
