#include <gmock/gmock.h>

#include <cmath>

#include "base/numeric.hpp"
#include "gpu/cuda_device.hpp"
#include "support/gpu.hpp"

namespace twinfuse::test {
namespace {

// Ties, subnormal values and overflows of both 16-bit types, and what is not finite.
constexpr std::array<double, 12> kValues{0,        1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-8, -1 - 0x3p-8, 0x3p-25,
                                         0x1p-130, 65520,       -3.4e38,     0.1,        INFINITY,    NAN};

// The whole array takes the dense kernel, and one element less the general one.
TEST(GpuKernels, ConvertAsTheHostDoes) {
  TWINFUSE_NEED_GPU();
  const auto device = gpu::open_device(-1);
  const Stream stream = device->own_stream();
  const Buffer source = device->allocate(sizeof(kValues)), target = device->allocate(sizeof(kValues));
  for (const DType from : {DType::kF16, DType::kBF16, DType::kF32}) {
    for (const DType to : {DType::kF16, DType::kBF16, DType::kF32}) {
      for (const std::int64_t count : {std::ssize(kValues), std::ssize(kValues) - 1}) {
        auto given = kValues, got = kValues;
        for (std::int64_t i = 0; i < count; ++i) core::store(given.data(), from, i, kValues.at(i));
        device->copy(source.data(), given.data(), sizeof(given), stream);
        device->fill(target.data(), 1, sizeof(got), stream);
        device->convert({{1, 1, 1, count}, {source.data(), from}, {target.data(), to}}, stream);
        device->copy(got.data(), target.data(), sizeof(got), stream);
        for (std::int64_t i = 0; i < count; ++i) {
          EXPECT_THAT(core::load(got.data(), to, i),
                      testing::NanSensitiveDoubleEq(core::round_to(to, core::load(given.data(), from, i))))
              << to_string(from) << " to " << to_string(to) << ", element " << i << " of " << count;
        }
      }
    }
  }
}

}  // namespace
}  // namespace twinfuse::test
