#include "train_demo/data/geometry.hpp"

#include <gmock/gmock.h>

#include <algorithm>

#include "train_demo/data/resize.hpp"

namespace train {
namespace {

using testing::ElementsAre;

TEST(CentralCrop, HasTheProportionsOfTheOutput) {
  EXPECT_EQ(central_crop({400, 256}, {224, 224}), (Box{88, 16, 224, 224}));
  EXPECT_EQ(central_crop({100, 300}, {64, 64}), (Box{0, 100, 100, 100}));
  EXPECT_EQ(central_crop({100, 100}, {40, 20}), (Box{0, 25, 100, 50}));
  EXPECT_EQ(central_crop({1, 900}, {224, 224}), (Box{0, 449, 1, 1}));
}

TEST(RandomCrop, SpansItsRangeOfAreasAndProportions) {
  for (const auto& [side, least] : {std::pair{224, 0.08}, std::pair{64, 0.64}}) {
    std::vector<double> areas;
    std::vector<double> aspects;
    for (std::uint64_t bits = 0; bits < 5000; ++bits) {
      const Box box = random_crop({1000, 1000}, {side, side}, bits);
      areas.push_back(box.width * box.height / 1e6);
      aspects.push_back(static_cast<double>(box.width) / box.height);
    }
    EXPECT_NEAR(std::ranges::min(areas), least, 0.01);
    EXPECT_NEAR(std::ranges::max(areas), 1, 0.03);
    EXPECT_NEAR(std::ranges::min(aspects), 3.0 / 4, 0.01);
    EXPECT_NEAR(std::ranges::max(aspects), 4.0 / 3, 0.01);
  }
}

TEST(RandomCrop, StaysWithinAnyImage) {
  for (const Size image : {Size{1, 1}, Size{2, 3}, Size{32768, 1}, Size{5, 4000}, Size{500, 375}}) {
    for (std::uint64_t bits = 0; bits < 500; ++bits) {
      const Box box = random_crop(image, {224, 224}, bits);
      ASSERT_TRUE(box.x >= 0 && box.width > 0 && box.x + box.width <= image.width);
      ASSERT_TRUE(box.y >= 0 && box.height > 0 && box.y + box.height <= image.height);
    }
  }
}

std::vector<std::uint8_t> resized(const std::vector<std::uint8_t>& line, Interval part, int length,
                                  bool column) {
  Bitmap bitmap{.pixels = std::make_unique<std::uint8_t[]>(line.size()),
                .row_bytes = column ? 1 : std::ssize(line),
                .channels = 1,
                .x = column ? Interval{0, 1} : part,
                .y = column ? part : Interval{0, 1}};
  std::ranges::copy(line, bitmap.pixels.get());
  return resize(bitmap, column ? Size{1, length} : Size{length, 1});
}

TEST(Resize, WeighsByATriangleThatWidensWithTheReduction) {
  for (const bool column : {false, true}) {
    EXPECT_THAT(resized({0, 100}, {0, 2}, 4, column), ElementsAre(0, 25, 75, 100));
    // The weights are 1:3:3:1, less those beyond the ends.
    EXPECT_THAT(resized({0, 0, 56, 0, 0, 70}, {0, 6}, 3, column), ElementsAre(8, 21, 30));
    EXPECT_THAT(resized({255, 10, 20, 255}, {1, 3}, 1, column), ElementsAre(15));
  }
}

}  // namespace
}  // namespace train
