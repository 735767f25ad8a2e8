// On a flat channel, a norm's bias can be beyond f16. A kernel must keep it out of the padding, and out of
// whatever fills up its tiles.
#include "base/numeric.hpp"
#include "conformance/portable_kernels.hpp"

namespace twinfuse::test {
namespace {

using enum core::Port;

constexpr double kX0 = -255, kSlope = 512, kOther = 1.0 / 64;

// The prologue makes ones of x, and would make an Inf of a zero.
void fill_constants(const core::Problem& problem) {
  const std::map<core::Port, double> values{
      {kX, kX0}, {kScale, kSlope}, {kBias, 1 - kX0 * kSlope}, {kW, kOther}, {kDy, kOther}};
  for (const core::PortInfo& info : core::ports(problem.op)) {
    for (std::int64_t i = 0; info.reads() && i < element_count(info.shape); ++i)
      core::store(problem.in[info.port], info.dtype, i, values.at(info.port));
  }
}

double expected_y(const core::Geometry& g, std::int64_t i) {
  const auto taps = [](std::int64_t at, std::int64_t size) { return 1 + (at > 0) + (at + 1 < size); };
  const std::int64_t terms = g.c / g.groups * taps(i / g.k % g.w, g.w) * taps(i / g.k / g.w % g.h, g.h);
  return kOther * static_cast<double>(terms);
}

double expected_dw(const core::Geometry& g, std::int64_t i) {
  const std::int64_t tap = i / (g.c / g.groups) % 9;
  return kOther * static_cast<double>(g.n * (g.h - (tap / 3 != 1)) * (g.w - (tap % 3 != 1)));
}

void expect_exact_results(const core::Problem& problem) {
  const core::Geometry& g = problem.op.shape;
  const bool forward = problem.op.kind == core::OpKind::kConvForward;
  const std::int64_t count = g.k * (forward ? g.rows() : 9 * g.c / g.groups);
  for (std::int64_t i = 0; i < count; ++i)
    ASSERT_EQ(core::load(problem.out[forward ? kY : kDw], DType::kF16, i),
              forward ? expected_y(g, i) : expected_dw(g, i))
        << i;
}

bool is_no_last_resort(const core::Candidate& each) { return each.tier != core::Tier::kLastResort; }

class FlatPrologue : public OnPortableKernels {};

TEST_F(FlatPrologue, LeavesNoInfBesideTheImages) {
  // No sum has over 2,048 terms, so f16 holds each exactly.
  for (const core::Geometry& g : {core::Geometry{37, 7, 7, 1024, 1024, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 32},
                                  core::Geometry{19, 9, 4, 32, 32, 3, 3, 1, 1, 1, 1, 1, 1},
                                  core::Geometry{5, 9, 15, 48, 48, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 6}}) {
    for (const core::OpKind kind : {core::OpKind::kConvForward, core::OpKind::kWeightGrad}) {
      const core::Op op{.kind = kind,
                        .shape = g,
                        .dtype = DType::kF16,
                        .prologue = core::norm_prologue({Activation::kRelu})};
      run_each(op, fill_constants, is_no_last_resort, expect_exact_results);
    }
  }
}

}  // namespace
}  // namespace twinfuse::test
