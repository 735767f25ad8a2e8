#include "reference/host_device.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "twinfuse/error.hpp"

// ASan would otherwise end the program at an allocation that cannot succeed.
// NOLINTNEXTLINE(readability-identifier-naming): ASan chose the name.
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }

namespace twinfuse::reference {
namespace {

using testing::ElementsAre;

TEST(HostDevice, AllocatesFillsAndCopies) {
  const auto device = make_host_device();
  const Buffer buffer = device->allocate(3);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % core::Device::kAlignment, 0U);
  EXPECT_EQ(device->foreign_memory(buffer.data()), "");
  std::vector<std::uint8_t> bytes(4);
  device->fill(buffer.data(), 7, 3, nullptr);
  device->copy(bytes.data(), buffer.data(), 3, nullptr);
  EXPECT_THAT(bytes, ElementsAre(7, 7, 7, 0));
}

TEST(HostDevice, ReportsThatThereIsNoRoom) {
  EXPECT_THAT([] { make_host_device()->allocate(std::size_t{1} << 62); },
              testing::Throws<Error>(testing::Property(&Error::code, ErrorCode::kOutOfMemory)));
}

TEST(HostDevice, ConvertsTypeAndLayout) {
  std::vector<std::uint16_t> from{0x3c00, 0x4000, 0x4200, 0x4400, 0x4500, 0x4600};  // 1 to 6 in f16.
  std::vector<float> to(6, -1);
  make_host_device()->convert({.extents = {1, 1, 2, 3},
                               .from = {from.data(), DType::kF16, {0, 0, 3, 1}},
                               .to = {to.data(), DType::kF32, {0, 0, 1, 2}}},
                              nullptr);
  EXPECT_THAT(to, ElementsAre(1, 4, 2, 5, 3, 6));
}

TEST(HostDevice, AccumulatesEachElementOnce) {
  constexpr int kCount = 100001;
  std::vector<float> from(kCount);
  std::vector<double> to(kCount, 10), expected(kCount);
  std::iota(from.begin(), from.end(), 0.0F);
  std::iota(expected.begin(), expected.end(), 10.5);
  make_host_device()->convert({.extents = {1, 1, 1, kCount},
                               .from = {from.data(), DType::kF32},
                               .to = {to.data(), DType::kF64},
                               .accumulate = true,
                               .offset = 0.5},
                              nullptr);
  EXPECT_EQ(to, expected);
}

}  // namespace
}  // namespace twinfuse::reference
