// How the inspectors share out their loops, and the GPU's kernels against the host's.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "conformance/backends.hpp"
#include "ops/group.hpp"
#include "support/gpu.hpp"
#include "support/op_catalogue.hpp"
#include "support/op_run.hpp"

namespace twinfuse::test {
namespace {

using core::Against;
using core::Op;
using core::Port;

struct CountVisits {
  using Task = std::uint32_t;  // The number of columns.
  using Fetched = std::uint32_t;
  static constexpr int kBatch = 4;

  CountVisits(Task of, std::uint32_t at) : columns(of), column(at) {}
  Fetched fetch(std::uint32_t row) const { return row * columns + column; }
  void add(std::uint32_t row, Fetched fetched, std::vector<int>& visits) const {
    EXPECT_EQ(fetched, fetch(row));
    ++visits.at(fetched);
  }

  std::uint32_t columns, column;
};

TEST(Columns, VisitEveryElementOnce) {
  for (const std::int64_t rows : {1, 3, 4, 5, 97}) {
    for (const std::int64_t workers : {1, 7, 20, 1000}) {
      const auto columns = core::Columns::shared_out(rows, 3, workers, 2);
      std::vector<int> visits(rows * 3);
      for (std::uint32_t i = 0; i < columns.workers(); ++i) columns.walk<CountVisits>(3, i, visits);
      EXPECT_EQ(visits, std::vector(rows * 3, 1)) << rows << " rows, " << workers << " workers";
    }
  }
}

TEST(Comparator, FindsOneWrongElementAnywhereInALargeTensor) {
  const core::Geometry shape{.n = 3, .h = 83, .w = 71, .c = 9, .k = 9};
  for (const Op& op :
       {Op{core::OpKind::kConvForward, shape, DType::kF16}, Op{core::OpKind::kTail, shape, DType::kF16}}) {
    OpRun run(op);
    run.run_on_oracle();
    const std::int64_t count = shape.rows() * shape.c;
    EXPECT_EQ(run.compare_with_oracle().tally.count, count);
    for (const std::int64_t i : {std::int64_t{0}, count / 3 + 1, count - 1}) {
      run.run_on_oracle();
      core::store(run.problem().out[Port::kY], op.dtype, i, run.problem().output(Port::kY, i) + 0.25);
      const compat::Finding finding = run.compare_with_oracle();
      EXPECT_TRUE(finding.failed());
      EXPECT_EQ(finding.tally.worst_index, i);
    }
  }
}

TEST(TrialData, RewritingTheEndsEqualsFillingAgain) {
  const compat::Platform host = compat::open_platform(BackendChoice::kReference, -1);
  for (const Op& op : every_op(8, DType::kF16)) {
    for (const core::PortInfo& info : core::ports(op)) {
      const auto fill = [&](std::vector<std::uint8_t>& bytes, bool non_finite, bool ends_only) {
        const auto kind = non_finite ? core::TrialKind::kNonFinite : core::TrialKind::kNoise;
        host.inspector->apply(core::TrialData::of(op, info, bytes.data(), kind, ends_only), nullptr);
      };
      std::vector<std::uint8_t> patched(info.bytes()), fresh(info.bytes());
      fill(patched, false, false);
      for (const bool non_finite : {true, false}) {
        fill(patched, non_finite, true);
        fill(fresh, non_finite, false);
        ASSERT_EQ(patched, fresh) << core::describe(op) << ": " << core::name(info.port);
      }
    }
  }
}

core::Problem upload(const core::Problem& problem, core::Device& device, std::vector<Buffer>& buffers) {
  core::Problem copy{.op = problem.op, .exact = problem.exact, .noisy = problem.noisy};
  for (const core::PortInfo& info : core::ports(problem.op)) {
    for (const auto side : {&core::Problem::in, &core::Problem::out, &core::Problem::other}) {
      if ((problem.*side)[info.port] == nullptr) continue;
      (copy.*side)[info.port] = buffers.emplace_back(device.allocate(info.bytes())).data();
      device.copy((copy.*side)[info.port], (problem.*side)[info.port], info.bytes(), nullptr);
    }
  }
  return copy;
}

// `suspect` makes both sides sample the same worst element of a convolution.
void expect_same_findings(const compat::Platform& host, const compat::Platform& gpu,
                          const core::Problem& problem) {
  std::vector<Buffer> buffers;
  const core::Problem uploaded = upload(problem, *gpu.device, buffers);
  std::optional<compat::Finding> suspect;
  for (const Against against :
       {Against::kOtherRun, Against::kDefinition, Against::kSameBits, Against::kItself}) {
    SCOPED_TRACE(static_cast<int>(against));
    const compat::Finding wanted = compat::Comparator(host, nullptr).compare(problem, against, suspect);
    const compat::Finding found = compat::Comparator(gpu, nullptr).compare(uploaded, against, suspect);
    if (!suspect) suspect = wanted;
    ASSERT_EQ(found.failed(), wanted.failed()) << found.sentence() << "\n" << wanted.sentence();
    // The GPU affords more samples.
    if (against == Against::kDefinition && problem.op.is_convolution()) continue;
    EXPECT_NEAR(found.tally.share(), wanted.tally.share(), 1e-4 * (1 + wanted.tally.share()));
    if (!wanted.failed()) continue;
    EXPECT_EQ(found.port, wanted.port);
    EXPECT_EQ(found.tally.count, wanted.tally.count);
    EXPECT_EQ(found.tally.worst_index, wanted.tally.worst_index);
  }
}

// In parts, so that the slow run under compute-sanitizer can be sharded.
constexpr int kParts = 8;
using GpuInspector = ::testing::TestWithParam<std::tuple<DType, int>>;

TEST_P(GpuInspector, FindsWhatTheHostFinds) {
  TWINFUSE_NEED_GPU();
  const compat::Platform host = compat::open_platform(BackendChoice::kReference, -1);
  const compat::Platform gpu = compat::open_platform(BackendChoice::kAuto, -1);
  const auto [dtype, part] = GetParam();
  const std::vector<Op> ops = every_op(dtype == DType::kF32 ? 5 : 24, dtype);
  ASSERT_GE(ops.size(), kParts);
  for (std::size_t at = part; at < ops.size(); at += kParts) {
    const Op& op = ops[at];
    SCOPED_TRACE(core::describe(op));
    OpRun run(op);
    run.run_on_oracle();
    ASSERT_FALSE(run.compare_with_oracle().failed());
    expect_same_findings(host, gpu, run.problem());
    for (const core::PortInfo& info : core::ports(op)) {
      if (!info.writes()) continue;
      SCOPED_TRACE(core::name(info.port));
      void* data = run.problem().out[info.port];
      const std::int64_t i =
          info.port == Port::kMask ? 0 : info.slice.place(element_count(info.shape) - 1, info.shape.back());
      const double right = core::load(data, info.dtype, i);
      core::store(data, info.dtype, i,
                  core::is_floating(info.dtype) ? 3 * right + 7 : static_cast<int>(right) ^ 1);
      expect_same_findings(host, gpu, run.problem());
      core::store(data, info.dtype, i, right);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, GpuInspector, ::testing::Combine(kEveryType, ::testing::Range(0, kParts)),
                         [](const auto& each) {
                           return core::text(to_string(std::get<0>(each.param)), "_",
                                             std::get<1>(each.param));
                         });

}  // namespace
}  // namespace twinfuse::test
