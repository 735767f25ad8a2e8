#include "train_demo/step_math.hpp"

#include <map>
#include <numeric>
#include <set>

#include "fixtures.hpp"

namespace train {
namespace {

using testing::ElementsAre;

TEST(Schedule, IsATriangleSampledInTheMiddleOfEachStep) {
  const Schedule schedule{.peak = 0.4, .steps = 10};
  EXPECT_FLOAT_EQ(schedule.at(0), 0.1F);
  EXPECT_FLOAT_EQ(schedule.at(1), 0.3F);
  EXPECT_FLOAT_EQ(schedule.at(2), 0.375F);
  EXPECT_FLOAT_EQ(schedule.at(9), 0.025F);
  EXPECT_EQ(schedule.at(10), 0);
  EXPECT_FLOAT_EQ(Schedule{.peak = 0.4}.at(1000), 0.4F);
}

StepState after(StepState state, std::string_view overflows, const LossScaling& scaling) {
  for (const char overflow : overflows) {
    if (overflow == 'x') state.overflow = 1;
    advance(state, 2, {}, scaling);
  }
  return state;
}

TEST(LossScale, HalvesOnAnOverflowAndDoublesAfterARunOfGoodSteps) {
  const LossScaling scaling{.initial = 8, .lowest = 1, .highest = 16, .growth_interval = 3};
  const StepState start{.loss_scale = 8};
  EXPECT_EQ(after(start, "x", scaling).loss_scale, 4);
  EXPECT_EQ(after(start, "..", scaling).loss_scale, 8);
  EXPECT_EQ(after(start, "...", scaling).loss_scale, 16);
  EXPECT_EQ(after(start, "......", scaling).loss_scale, 16);
  EXPECT_EQ(after(start, "..x..", scaling).loss_scale, 4);

  const StepState end = after(start, "x.x...", scaling);
  EXPECT_EQ(end.loss_scale, 4);
  EXPECT_EQ(end.step, 6);
  EXPECT_EQ(end.skipped_steps, 2);
  EXPECT_EQ(end.loss_sum, 12);
  EXPECT_EQ(end.diverged_step, 0);
}

TEST(LossScale, StaysAtOneByDefault) { EXPECT_EQ(after({}, std::string(2500, '.'), {}).loss_scale, 1); }

TEST(Divergence, IsTheFirstStepThatNoScaleCanMend) {
  EXPECT_EQ(after({.loss_scale = 4}, "xxxx", {}).diverged_step, 3);
  StepState state;
  for (const float loss : {1.0F, NAN, 1.0F, INFINITY}) advance(state, loss, {}, kDynamicScaling);
  EXPECT_EQ(state.diverged_step, 2);
}

std::vector<float> moved(const ImageShape& shape, const Sample& sample) {
  const std::vector<std::uint8_t> pixels{1, 2, 3, 4, 5, 6};
  const Feed feed{.pixels = pixels.data(),
                  .shape = shape,
                  .normalization = {.mean = {1, 1, 1}, .inverse_std = {10, 10, 10}}};
  std::vector<float> values(pixels.size());
  for (int i = 0; i < shape.elements(); ++i) values[i] = sample_value(feed, sample, i);
  return values;
}

TEST(Augmentation, FlipsThenShiftsAndFillsWithBlack) {
  const ImageShape gray{.height = 2, .width = 3};
  EXPECT_THAT(moved(gray, {}), ElementsAre(0, 10, 20, 30, 40, 50));
  EXPECT_THAT(moved(gray, {.flip = true}), ElementsAre(20, 10, 0, 50, 40, 30));
  EXPECT_THAT(moved(gray, {.shift_x = -2}), ElementsAre(20, -10, -10, 50, -10, -10));
  EXPECT_THAT(moved(gray, {.shift_y = -1}), ElementsAre(30, 40, 50, -10, -10, -10));
  EXPECT_THAT(moved(gray, {.flip = true, .shift_y = 1, .shift_x = 1}),
              ElementsAre(-10, -10, -10, -10, 20, 10));
  EXPECT_THAT(moved({.height = 1, .width = 2, .channels = 3}, {.flip = true}),
              ElementsAre(30, 40, 50, 0, 10, 20));
}

TEST(Augmentation, DrawsEveryFlipAndShiftEvenly) {
  const Feed feed{.count = 100, .augment = true, .seed = 3};
  std::map<std::tuple<bool, int, int>, int> counts;
  for (int draw = 0; draw < 50000; ++draw) {
    const Sample sample = pick_sample(feed, draw / 100, 100, draw % 100);
    ASSERT_LE(std::max(std::abs(sample.shift_x), std::abs(sample.shift_y)), 2);
    ++counts[{sample.flip, sample.shift_y, sample.shift_x}];
  }
  EXPECT_EQ(counts.size(), 50);
  for (const auto& [move, count] : counts) EXPECT_NEAR(count, 1000, 160);  // Five standard deviations.
}

TEST(Batches, DropTheLastPartialOneAndStartOver) {
  const std::vector<std::int32_t> order{4, 2, 0, 1, 3};
  const Feed feed{.count = 5, .order = order.data()};
  std::vector<std::int64_t> images(6);
  for (int i = 0; i < 6; ++i) images[i] = pick_sample(feed, i / 2, 2, i % 2).image;
  EXPECT_THAT(images, ElementsAre(4, 2, 0, 1, 4, 2));
}

TEST(Batches, AreShuffledAnewForEachEpochAndSeed) {
  std::vector<std::int32_t> all(50);
  std::iota(all.begin(), all.end(), 0);
  const std::set orders{all, shuffled_order(50, 1, 0), shuffled_order(50, 0, 1), shuffled_order(50, 1, 1)};
  EXPECT_EQ(orders.size(), 4);
  for (const auto& order : orders) EXPECT_TRUE(std::ranges::is_permutation(order, all));
  EXPECT_TRUE(orders.contains(shuffled_order(50, 1, 1)));
}

TEST(Normalization, IsTheMeanAndStandardDeviationOfAllPixels) {
  const Normalization normalization = measure_normalization({.pixels = {2, 4, 4, 4, 5, 5, 7, 9}});
  EXPECT_EQ(normalization.mean[0], 5);
  EXPECT_EQ(normalization.inverse_std[0], 0.5F);
}

}  // namespace
}  // namespace train
