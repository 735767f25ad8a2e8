#include "gpu/hardware.hpp"

#include <gmock/gmock.h>

#include <cstdlib>

#include "base/text.hpp"
#include "support/gpu.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using gpu::Hardware;
using ::testing::AllOf;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

constexpr Hardware kH100{90, 132, 228 << 10, 227 << 10}, kRtx5090{120, 170, 100 << 10, 99 << 10};

TEST(Hardware, ALimitTakesAwayInstructionsAndSharedMemory) {
  EXPECT_THAT(gpu::limited(kH100, 75), FieldsAre(75, 132, 64 << 10, 64 << 10, 0));
  EXPECT_THAT(gpu::limited(kH100, 80), FieldsAre(80, 132, 164 << 10, 163 << 10, 0));
  EXPECT_THAT(gpu::limited(kH100, 86), FieldsAre(86, 132, 100 << 10, 99 << 10, 0));
  EXPECT_TRUE(gpu::limited(kH100, 90).is_hopper());
}

TEST(Hardware, ALimitAddsNothing) {
  EXPECT_THAT(gpu::limited(kRtx5090, 80), FieldsAre(80, 170, 100 << 10, 99 << 10, 0));
  EXPECT_FALSE(gpu::limited(kRtx5090, 90).is_hopper());
  EXPECT_THAT(gpu::limited({80, 108, 164 << 10, 163 << 10}, 90), FieldsAre(80, 108, 164 << 10, 163 << 10, 0));
  // An A100 has more shared memory than the GPUs after it.
  EXPECT_THAT(gpu::limited({80, 108, 164 << 10, 163 << 10}, 86), FieldsAre(80, 108, 100 << 10, 99 << 10, 0));
}

// A GPU may run code that was compiled for an older one.
TEST(Hardware, UsesOnlyWhatTheCompiledCodeHas) {
  Hardware hardware = kH100;
  for (const int compiled : {75, 80, 90}) {
    hardware.compiled = compiled;
    EXPECT_EQ(hardware.has_mma(), compiled >= 80);
  }
  EXPECT_FALSE(gpu::limited(hardware, 75).has_mma());
}

TEST(Hardware, CountsTheDriversShareOfEachBlock) {
  EXPECT_EQ(kRtx5090.resident_blocks(49 << 10), 2);
  EXPECT_EQ(kRtx5090.resident_blocks(50 << 10), 1);
  EXPECT_EQ(kRtx5090.resident_blocks(100 << 10), 0);
}

class MaxArch : public ::testing::Test {
 protected:
  static void set(const std::string& value) { setenv("TWINFUSE_MAX_ARCH", value.c_str(), 1); }
  void TearDown() override { set(before_ ? std::to_string(*before_) : ""); }

 private:
  std::optional<int> before_ = gpu::max_architecture();
};

TEST_F(MaxArch, TakesOnlyTheListedValues) {
  set("");
  EXPECT_EQ(gpu::max_architecture(), std::nullopt);
  set("86");
  EXPECT_EQ(gpu::max_architecture(), 86);
  for (const char* value : {"8.6", "sm_80", "89", "0"}) {
    set(value);
    EXPECT_THAT(error_of(ErrorCode::kInvalidArgument, gpu::max_architecture),
                AllOf(HasSubstr("TWINFUSE_MAX_ARCH"), HasSubstr(value), HasSubstr("75, 80, 86 or 90")));
  }
}

TEST_F(MaxArch, OnTheGpuIsNamedAndLeavesNoTensorCoreKernelAt75) {
  TWINFUSE_NEED_GPU();
  set("75");
  std::string warnings;
  const Context context({.tune = false,
                         .cache_directory = "",
                         .log = [&](LogLevel /*level*/, std::string_view line) { warnings += line; }});
  EXPECT_THAT(context.device_description(), HasSubstr("TWINFUSE_MAX_ARCH=75"));
  const Rig rig(context, "convbn n=2 c=3 h=32 w=32 k=32 r=3 act=relu dtype=bf16; bottleneck width=8 k=32");
  for (const char* kernel : {"tiled", "halo", "stem", "paired"})
    EXPECT_THAT(core::text(rig.plan().report()), ::testing::Not(HasSubstr(kernel)));
  EXPECT_THAT(warnings, HasSubstr("Use f16"));
}

}  // namespace
}  // namespace twinfuse::test
