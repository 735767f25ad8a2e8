// Streams that have only some of the GPU's multiprocessors.
#include <cuda.h>
#include <gmock/gmock.h>

#include "compat/platform.hpp"
#include "gpu/cuda_handles.hpp"
#include "gpu/driver.hpp"
#include "gpu/hardware.hpp"
#include "support/gpu.hpp"

namespace twinfuse::test {
namespace {

#define TWINFUSE_DRIVER(name) gpu::driver_function<decltype(name)>(#name)

class GreenContext : public ::testing::Test {
 protected:
  void SetUp() override {
    TWINFUSE_NEED_GPU();
    if (!gpu::usable_hardware().has_mma() || TWINFUSE_DRIVER(cuGreenCtxCreate) == nullptr)
      GTEST_SKIP() << "This needs compute capability 8.0, and a driver for CUDA 12.4.";
    platform_ = compat::open_platform(BackendChoice::kAuto, -1);
    CUdevResource all{}, some{};
    CUdevResourceDesc description{};
    unsigned groups = 1;
    ASSERT_EQ(TWINFUSE_DRIVER(cuDeviceGetDevResource)(0, &all, CU_DEV_RESOURCE_TYPE_SM), 0);
    ASSERT_EQ(TWINFUSE_DRIVER(cuDevSmResourceSplitByCount)(&some, &groups, &all, nullptr, 0, 8), 0);
    ASSERT_EQ(TWINFUSE_DRIVER(cuDevResourceGenerateDesc)(&description, &some, 1), 0);
    ASSERT_EQ(TWINFUSE_DRIVER(cuGreenCtxCreate)(&green_, description, 0, CU_GREEN_CTX_DEFAULT_STREAM), 0);
    CUcontext context{};
    ASSERT_EQ(TWINFUSE_DRIVER(cuCtxFromGreenCtx)(&context, green_), 0);
    ASSERT_EQ(TWINFUSE_DRIVER(cuCtxPushCurrent_v2)(context), 0);
    ASSERT_EQ(TWINFUSE_DRIVER(cuStreamCreate)(&stream_, CU_STREAM_NON_BLOCKING), 0);
    ASSERT_EQ(TWINFUSE_DRIVER(cuCtxPopCurrent_v2)(&context), 0);
  }

  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
    if (green_ != nullptr) TWINFUSE_DRIVER(cuGreenCtxDestroy)(green_);
  }

  const compat::Platform& platform() const { return platform_; }
  cudaStream_t stream() const { return stream_; }

 private:
  compat::Platform platform_;
  CUgreenCtx green_ = nullptr;
  cudaStream_t stream_ = nullptr;
};

// A capture accepts a cooperative launch that does not fit, and its replay then never ends.
TEST_F(GreenContext, ReplaysEachGramKernel) {
  ASSERT_FALSE(gpu::has_whole_gpu(stream()));
  EXPECT_TRUE(gpu::has_whole_gpu(nullptr));
  constexpr std::int64_t kRows = 80000, kChannels = 128;
  const core::Op op{.kind = core::OpKind::kProducts,
                    .shape = {kRows, 1, 1, kChannels, kChannels},
                    .dtype = DType::kF16,
                    .gram = true};
  core::Device& device = *platform().device;
  const std::vector<std::uint16_t> ones(kRows * kChannels, 0x3c00);
  const Buffer x = device.allocate(2 * ones.size()),
               results = device.allocate(4 * (kChannels + 1) * kChannels);
  device.copy(x.data(), ones.data(), x.bytes(), nullptr);
  core::Args args;
  args[core::Port::kX] = x.data();
  args[core::Port::kProducts] = results.data();
  args[core::Port::kSums] = static_cast<float*>(results.data()) + kChannels * kChannels;
  const auto native = std::ranges::find(platform().backends, compat::kHelper, &core::Backend::name);
  int kernels = 0;
  for (const core::Candidate& each : (*native)->offer(op, false).candidates) {
    if (!each.name.starts_with("pointwise Gram")) continue;
    const auto plan = each.build().plan;
    const Buffer workspace = device.allocate(plan->workspace_bytes());
    device.time(
        [&] {
          device.fill(results.data(), 0, results.bytes(), stream());
          plan->run(args, workspace.data(), stream());
        },
        stream());
    std::vector<float> sums(results.bytes() / sizeof(float));
    device.copy(sums.data(), results.data(), results.bytes(), stream());
    EXPECT_THAT(sums, ::testing::Each(kRows)) << each.name;
    ++kernels;
  }
  EXPECT_EQ(kernels, 2);
}

}  // namespace
}  // namespace twinfuse::test
