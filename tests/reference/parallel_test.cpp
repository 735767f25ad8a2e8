#include "reference/parallel.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <iostream>
#include <stdexcept>
#include <vector>

#include "base/numeric.hpp"
#include "reference/op_runner.hpp"

namespace twinfuse::reference {
namespace {

TEST(ParallelFor, RunsEachIndexOnce) {
  for (const std::int64_t count : {0, 1, 2, 1000}) {
    std::vector<std::atomic<int>> visits(count + 1);
    parallel_for(count, [&](std::int64_t i) { ++visits.at(i); });
    for (std::int64_t i = 0; i <= count; ++i) EXPECT_EQ(visits[i], i < count ? 1 : 0);
  }
}

TEST(ParallelFor, NestsAndServesSeveralThreads) {
  const auto nested_sum = [] {
    std::atomic<std::int64_t> sum = 0;
    parallel_for(100, [&](std::int64_t high) {
      parallel_for(100, [&](std::int64_t low) { sum += high * 100 + low; });
    });
    return sum.load();
  };
  std::vector<std::future<std::int64_t>> sums(4);
  for (auto& sum : sums) sum = std::async(std::launch::async, nested_sum);
  for (auto& sum : sums) EXPECT_EQ(sum.get(), 9999 * 10000 / 2);
}

TEST(ParallelFor, ForwardsAnExceptionAndStaysUsable) {
  const auto throw_at_seven = [](std::int64_t i) {
    if (i == 7) throw std::domain_error("seven");
  };
  EXPECT_THROW(parallel_for(4, [&](std::int64_t) { parallel_for(50, throw_at_seven); }), std::domain_error);
  std::atomic<int> calls = 0;
  parallel_for(50, [&](std::int64_t) { ++calls; });
  EXPECT_EQ(calls, 50);
}

// Results whose last bits would move with the order of any sum.
Values long_sums() {
  using enum core::OpKind;
  const core::Geometry shape{.n = 9, .h = 31, .w = 29, .c = 12, .k = 10, .r = 3, .s = 3};
  Values all;
  for (const DType dtype : {DType::kF32, DType::kF64}) {
    for (const core::Op& op : std::vector<core::Op>{
             {.kind = kConvForward,
  .shape = shape,
  .dtype = dtype,
  .epilogue = {.moments = core::Moments::kCentred}},
             {.kind = kWeightGrad, .shape = shape, .dtype = dtype},
             {.kind = kDataGrad,
             .shape = shape,
             .dtype = dtype,
             .epilogue = {.activation = core::gated_relu(core::Gate::kRecompute), .bn_sums = true}}}) {
      for (const auto& [port, values] : run(op, make_inputs(op, noise)))
        all.insert(all.end(), values.begin(), values.end());
    }
  }
  return all;
}

std::string digest(const Values& values) {
  std::uint64_t hash = 0;
  for (const double value : values) hash = core::mix(hash ^ core::bits_as<std::uint64_t>(value));
  return "digest " + std::to_string(hash);
}

[[noreturn]] void print_digest_on_one_cpu() {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  if (sched_setaffinity(0, sizeof(one), &one) != 0) std::_Exit(1);
  std::cerr << digest(long_sums());
  std::_Exit(0);
}

TEST(ParallelFor, ResultsDoNotDependOnTheThreadCount) {
  // This style runs the test again in a fresh process, which must not size its pool before it is pinned.
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const auto matches_this_process = [](const std::string& output) {
    return output.ends_with(digest(long_sums()));
  };
  EXPECT_EXIT(print_digest_on_one_cpu(), testing::ExitedWithCode(0), testing::Truly(matches_this_process));
}

}  // namespace
}  // namespace twinfuse::reference
