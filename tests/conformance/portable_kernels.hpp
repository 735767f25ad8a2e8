// The fixture of tests that run each of our kernels for an op, on data of their own.
#pragma once

#include "base/text.hpp"
#include "conformance/backends.hpp"
#include "support/op_run.hpp"

namespace twinfuse::test {

class OnPortableKernels : public ::testing::Test {
 protected:
  void SetUp() override {
    TWINFUSE_NEED_GPU();
    platform_ = compat::open_platform(BackendChoice::kAuto, -1);
    if (!runs_portable_kernels(platform_.description()))
      GTEST_SKIP() << "These kernels need compute capability 8.0.";
  }

  core::Device& device() const { return *platform_.device; }

  std::vector<core::Candidate> candidates(const core::Op& op) const {
    return (*std::ranges::find(platform_.backends, compat::kHelper, &core::Backend::name))
        ->offer(op, false)
        .candidates;
  }

  // Calls expect(problem) after each candidate that is `wanted`. There must be one.
  void run_each(const core::Op& op, void (*fill)(const core::Problem&),
                bool (*wanted)(const core::Candidate&), void (*expect)(const core::Problem&)) const {
    OpRun run(op);
    fill(run.problem());
    int tried = 0;
    for (const core::Candidate& each : candidates(op)) {
      if (!wanted(each)) continue;
      SCOPED_TRACE(core::text(core::describe(op), ": ", each.name));
      const auto kernel = std::make_shared<compat::Kernel>();
      kernel->plan = each.build().plan;
      run.run(platform_, {.op = op, .kernel = kernel});
      expect(run.problem());
      ++tried;
    }
    EXPECT_GT(tried, 0) << core::describe(op);
  }

 private:
  compat::Platform platform_;
};

}  // namespace twinfuse::test
