#include "kernel_shares.hpp"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "compat/lab.hpp"
#include "native/conv/halo/offer.hpp"
#include "native/conv/lines/offer.hpp"
#include "native/conv/pointwise/offer.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::test {
namespace {

using bench::Outcome;
using testing::HasSubstr;
using testing::Not;

struct Printed {
  Outcome outcome;
  std::string text;
};

// x and y have 1,024 bytes each and w has 128, so a copy of as many takes 100 microseconds.
Outcome print(const Ways& ways, bool json, std::ostream& out) {
  Lab lab(with_ways(kConv, {{"native", ways}, {"graph", {{"of cuDNN", 1}}}}));
  const core::Op op{kConv, {.n = 4, .h = 4, .w = 4, .c = 8, .k = 8}, DType::kF16};
  return bench::print_shares(lab.platform(BackendChoice::kAuto), {{"small", op}}, 2176 / 100e-6, json, out);
}

Printed shares_of(const Ways& ways, bool json = false) {
  std::ostringstream out;
  const Outcome outcome = print(ways, json, out);
  return {outcome, out.str()};
}

TEST(KernelShares, TheFastestKernelMustReachTheTarget) {
  const Printed met = shares_of({{"slow", 399}, {"fast", 124}});
  EXPECT_EQ(met.outcome, Outcome::kMet);
  EXPECT_THAT(met.text, HasSubstr("399.0 us   25%  slow"));
  EXPECT_THAT(met.text, HasSubstr("124.0 us   80%  fast"));
  EXPECT_THAT(met.text, HasSubstr("0 fall short of 80%"));

  const Printed missed = shares_of({{"slow", 399}, {"nearly", 125.5}});
  EXPECT_EQ(missed.outcome, Outcome::kSlow);
  EXPECT_THAT(missed.text, HasSubstr("79%  nearly"));
  EXPECT_THAT(missed.text, HasSubstr("1 fall short of 80%"));
}

TEST(KernelShares, AKernelThatIsWrongOrRefusesFailsItsOpAndHasNoTime) {
  for (const Flaw flaw : {Flaw::kBorderRow, Flaw::kSwallowsNan, Flaw::kRefusesToBuild, Flaw::kRefusesToRun}) {
    const Printed printed = shares_of({{"flawed", 100, flaw}, {"right", 110}}, true);
    EXPECT_EQ(printed.outcome, Outcome::kFaulty);
    nlohmann::json flawed, right;
    std::istringstream(printed.text) >> flawed >> right;
    EXPECT_NE(flawed.at("fault"), "");
    EXPECT_FALSE(flawed.contains("share"));
    EXPECT_EQ(right.at("case"), "small");
    EXPECT_THAT(right.at("device").get<std::string>(), HasSubstr("Scripted device"));
    EXPECT_EQ(right.at("kernel"), "right");
    EXPECT_EQ(right.at("microseconds"), 110);
    EXPECT_NEAR(right.at("share").get<double>(), 100.0 / 110, 1e-9);
  }
}

TEST(KernelShares, AKernelThatKillsTheDeviceIsNamedLast) {
  std::ostringstream out;
  EXPECT_THROW(print({{"before", 100}, {"fatal", 100, Flaw::kKillsTheDevice}, {"after", 100}}, false, out),
               Error);
  EXPECT_THAT(out.str(), HasSubstr("%  before"));
  EXPECT_THAT(out.str(), HasSubstr("fatal: "));
  EXPECT_THAT(out.str(), Not(HasSubstr("after")));
}

TEST(KernelShares, ALeakyReluLeaks) {
  for (const auto& [name, op] : bench::kernel_cases(2, DType::kF16, Activation::kLeakyRelu)) {
    EXPECT_EQ(op.prologue.activation.leak > 0, name.find("prologue") != std::string::npos) << name;
    EXPECT_EQ(op.epilogue.activation.leak > 0, name.ends_with("sums")) << name;
  }
}

TEST(KernelShares, LibrariesAndTheDirectKernelDoNotCount) {
  const Printed printed = shares_of(
      {{"cublasLtMatmul(heuristic 0)", 100}, {"direct", 100, Flaw::kNone, core::Tier::kLastResort}});
  EXPECT_EQ(printed.outcome, Outcome::kFaulty);
  EXPECT_THAT(printed.text, HasSubstr("no kernel of ours"));
  EXPECT_THAT(printed.text, Not(HasSubstr(" us ")));
}

TEST(KernelShares, EachCaseHasANameOfItsOwnAndAPortableKernel) {
  const gpu::Hardware h100{90, 132, 228 << 10, 227 << 10, 90}, hardware = gpu::limited(h100, 86);
  for (const Activation activation : {Activation::kRelu, Activation::kSilu}) {
    std::set<std::string> names;
    for (const auto& [name, op] : bench::kernel_cases(256, DType::kBF16, activation)) {
      EXPECT_TRUE(names.insert(name).second) << name;
      EXPECT_FALSE(native::pointwise_kernels(op, hardware).empty() &&
                   native::line_buffer_kernels(op, hardware).empty() &&
                   native::halo_kernels(op, hardware).empty())
          << name;
    }
    EXPECT_TRUE(names.contains("56px 128>128 3x3/1 g32 data_grad+sums"));
  }
}

}  // namespace
}  // namespace twinfuse::test
