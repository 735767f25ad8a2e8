// The host's kernels against values worked out by hand, and the GPU's against the host's.
#include <array>

#include "fixtures.hpp"
#include "support/gpu.hpp"

namespace train {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;
using twinfuse::Buffer;
using twinfuse::DType;
using Floats = std::vector<float>;

constexpr std::array kTypes{DType::kF16, DType::kBF16, DType::kF32};
constexpr std::int64_t kBlock = FlatParameters::kAlignment;

Device host() { return Device({.backend = twinfuse::BackendChoice::kReference}); }

// From -size to size.
Floats noise(std::size_t count, float size, std::uint64_t seed) {
  const Images bytes = random_images(static_cast<std::int64_t>(count), {.height = 1, .width = 1}, 2, seed);
  Floats values(bytes.pixels.begin(), bytes.pixels.end());
  for (float& value : values) value = (value / 127.5F - 1) * size;
  return values;
}

StepState read_state(const Device& device, const Buffer& state) {
  return device.read<StepState>(state.data(), 1).front();
}

struct Gathered {
  Floats images;
  std::vector<std::int32_t> labels;
};

// Step 3 of a shuffled and augmented feed, or else the batch that runs over the set's end.
Gathered gather(const Device& device, const Images& images, int size, DType dtype, bool training) {
  const DeviceImages bytes(device, images, {.mean = {100.3F, 7, 200}, .inverse_std = {0.013F, 0.5F, 0.1F}});
  const Buffer order = device.upload(shuffled_order(images.count(), 7, 0));
  Feed feed = bytes.feed();
  feed.order = training ? data_of<std::int32_t>(order) : nullptr;
  if (!training) {  // The last two images alone.
    feed.pixels += (feed.count - 2) * images.shape.elements();
    feed.labels += feed.count - 2;
    feed.count = 2;
  }
  feed.augment = training;
  const std::size_t count = std::size_t{1} * size * images.shape.elements();
  const Buffer out = device.allocate<std::byte>(count * twinfuse::size_of(dtype));
  const Buffer labels = device.allocate<std::int32_t>(size);
  const Buffer state = device.upload<StepState>({{.step = 3}});
  device.kernels->gather(
      feed, {.dtype = dtype, .size = size, .images = out.data(), .labels = data_of<std::int32_t>(labels)},
      data_of<StepState>(state));
  return {download(device, out.data(), dtype, count), device.read<std::int32_t>(labels.data(), size)};
}

struct Scored {
  Floats losses;
  Floats gradient;
  StepState state;
};

Scored score(const Device& device, const Floats& logits, const std::vector<std::int32_t>& labels, DType dtype,
             float loss_scale) {
  const Buffer in = upload(device, logits, dtype);
  const Buffer out = upload(device, Floats(logits.size(), NAN), dtype);
  const Buffer targets = device.upload(labels);
  const Buffer losses = device.allocate<float>(labels.size());
  const Buffer state = device.upload<StepState>({{.loss_scale = loss_scale}});
  const Batch batch{.dtype = dtype,
                    .size = static_cast<int>(labels.size()),
                    .classes = static_cast<int>(logits.size() / labels.size()),
                    .labels = data_of<std::int32_t>(targets),
                    .logits = in.data(),
                    .logits_gradient = out.data(),
                    .losses = data_of<float>(losses)};
  device.kernels->cross_entropy(batch, data_of<StepState>(state));
  device.kernels->finish_step(batch, {.peak = 0.4, .steps = 10}, kDynamicScaling, data_of<StepState>(state));
  return {device.read<float>(losses.data(), labels.size()),
          download(device, out.data(), dtype, logits.size()), read_state(device, state)};
}

struct Updated {
  Floats weights;
  Floats narrow_weights;
  Floats velocities;
  bool overflow;
};

// Two steps at a rate of 0.1 with the same gradients, which carry a loss scale of 4.
Updated update_twice(const Device& device, const Floats& weights, const Floats& gradients, DType dtype,
                     std::int64_t narrow_count) {
  const auto split = gradients.begin() + narrow_count;
  const Buffer master = device.upload(weights);
  const Buffer velocities = device.allocate<float>(weights.size());
  const Buffer narrow_weights = upload(device, {weights.begin(), weights.begin() + narrow_count}, dtype);
  const Buffer narrow_gradients = upload(device, {gradients.begin(), split}, dtype);
  const Buffer wide_gradients = device.upload(Floats(split, gradients.end()));
  const Buffer state = device.upload<StepState>({{.learning_rate = 0.1F, .loss_scale = 4}});
  const FlatParameters flat{.narrow_dtype = dtype,
                            .count = std::ssize(weights),
                            .narrow_count = narrow_count,
                            .weights = data_of<float>(master),
                            .velocities = data_of<float>(velocities),
                            .narrow_weights = narrow_weights.data(),
                            .narrow_gradients = narrow_gradients.data(),
                            .wide_gradients = data_of<float>(wide_gradients)};
  for (int step = 0; step < 2; ++step) {
    device.kernels->find_overflow(flat, data_of<StepState>(state));
    device.kernels->update(flat, data_of<StepState>(state));
  }
  return {device.read<float>(flat.weights, flat.count),
          download(device, flat.narrow_weights, dtype, narrow_count),
          device.read<float>(flat.velocities, flat.count), read_state(device, state).overflow != 0};
}

void expect_any_overflow_skips_the_update(const Device& device) {
  constexpr std::int64_t kNarrow = 17 * kBlock;
  constexpr std::int64_t kCount = 20 * kBlock;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const std::int64_t place : {std::int64_t{0}, kNarrow - 1, kNarrow, kCount - 1}) {
      for (const float bad : {NAN, -INFINITY}) {
        Floats gradients(kCount, 1);
        gradients[place] = bad;
        const Updated result = update_twice(device, Floats(kCount, 2), gradients, dtype, kNarrow);
        EXPECT_TRUE(result.overflow) << place;
        EXPECT_THAT(result.weights, Each(2));
        EXPECT_THAT(result.narrow_weights, Each(2));
        EXPECT_THAT(result.velocities, Each(0));
      }
    }
  }
}

void expect_non_finite_logits_to_show(const Device& device) {
  for (const float bad : {NAN, INFINITY}) {
    const Scored result = score(device, {5, bad, 0, 0}, {0, 0}, DType::kF16, 1);
    EXPECT_FALSE(std::isfinite(result.state.loss));
    EXPECT_FALSE(std::isfinite(result.gradient[0]));
    EXPECT_EQ(result.state.diverged_step, 1);
  }
}

TEST(HostKernels, GatherRepeatsTheLastImageToFillABatch) {
  const Images images{.shape = {.height = 1, .width = 1}, .pixels = {0, 100, 200}, .labels = {5, 6, 7}};
  const Gathered batch = gather(host(), images, 3, DType::kF32, false);
  EXPECT_THAT(batch.images, Pointwise(FloatNear(1e-6F), Floats{-0.0039F, 1.2961F, 1.2961F}));
  EXPECT_THAT(batch.labels, ElementsAre(6, 7, 7));
}

TEST(HostKernels, CrossEntropyIsScaledAveragedAndSafeWithLargeLogits) {
  // The probabilities are 1/4 and 3/4, then 1/2 and 1/2.
  const Scored result = score(host(), {0, std::log(3.0F), 1000, 1000}, {0, 1}, DType::kF32, 8);
  EXPECT_THAT(result.losses, Pointwise(FloatNear(1e-6F), Floats{1.3862944F, 0.6931472F}));
  EXPECT_THAT(result.gradient, Pointwise(FloatNear(1e-6F), Floats{-3, 3, 2, -2}));
  EXPECT_FLOAT_EQ(result.state.loss, 1.0397208F);
  EXPECT_FLOAT_EQ(result.state.learning_rate, 0.3F);
}

TEST(HostKernels, UpdateIsNesterovSgdWithWeightDecay) {
  // g = 1 + 2 * 5e-4 = 1.001, v = 1.001, w = 2 - 0.1 * (g + 0.9 v) = 1.80981. Then g = 1.000904905.
  const Updated result =
      update_twice(host(), Floats(2 * kBlock, 2), Floats(2 * kBlock, 4), DType::kF16, kBlock);
  EXPECT_FALSE(result.overflow);
  EXPECT_THAT(result.velocities, Each(FloatNear(1.9018049F, 1e-6F)));
  EXPECT_THAT(result.weights, Each(FloatNear(1.5385571F, 1e-6F)));
  EXPECT_THAT(result.narrow_weights, Each(1575.0F / 1024));
}

TEST(HostKernels, AnyOverflowSkipsTheUpdate) { expect_any_overflow_skips_the_update(host()); }

TEST(HostKernels, NonFiniteLogitsShow) { expect_non_finite_logits_to_show(host()); }

TEST(GpuKernels, GatherExactlyTheHostsBatches) {
  TWINFUSE_NEED_GPU();
  const Device gpu({});
  const Images images = random_images(23, {.height = 9, .width = 13, .channels = 3}, 10, 1);
  for (const DType dtype : kTypes) {
    for (const bool training : {true, false}) {
      const Gathered got = gather(gpu, images, 10, dtype, training);
      const Gathered wanted = gather(host(), images, 10, dtype, training);
      EXPECT_EQ(got.images, wanted.images);
      EXPECT_EQ(got.labels, wanted.labels);
    }
  }
}

TEST(GpuKernels, ScoreAsTheHostDoes) {
  TWINFUSE_NEED_GPU();
  const Device gpu({});
  constexpr int kRows = 301;
  for (const DType dtype : kTypes) {
    for (const int classes : {3, 1000}) {
      const Floats logits = noise(std::size_t{1} * kRows * classes, 6, 2);
      const std::vector<std::int32_t> labels = random_images(kRows, {}, classes, 3).labels;
      const Scored got = score(gpu, logits, labels, dtype, 1024);
      const Scored wanted = score(host(), logits, labels, dtype, 1024);
      // The sums run in different orders, and each side then rounds once to the type.
      const float ulp = dtype == DType::kF16 ? 0x1p-10F : dtype == DType::kBF16 ? 0x1p-7F : 0;
      for (std::size_t i = 0; i < logits.size(); ++i) {
        ASSERT_NEAR(got.gradient[i], wanted.gradient[i], (ulp + 1e-5F) * std::abs(wanted.gradient[i]) + 2e-6F)
            << i;
      }
      EXPECT_THAT(got.losses, Pointwise(FloatNear(2e-5F), wanted.losses));
      EXPECT_NEAR(got.state.loss, wanted.state.loss, 2e-5F);
      EXPECT_FLOAT_EQ(got.state.learning_rate, wanted.state.learning_rate);
      EXPECT_EQ(got.state.step, 1);
    }
  }
}

TEST(GpuKernels, UpdateAsTheHostDoes) {
  TWINFUSE_NEED_GPU();
  const Device gpu({});
  const Floats weights = noise(37 * kBlock, 1, 4);
  const Floats gradients = noise(37 * kBlock, 2, 5);
  for (const DType dtype : kTypes) {
    const std::int64_t narrow_count = dtype == DType::kF32 ? 0 : 21 * kBlock;
    const Updated got = update_twice(gpu, weights, gradients, dtype, narrow_count);
    const Updated wanted = update_twice(host(), weights, gradients, dtype, narrow_count);
    EXPECT_FALSE(got.overflow);
    EXPECT_THAT(got.weights, Pointwise(FloatNear(1e-6F), wanted.weights));
    EXPECT_THAT(got.velocities, Pointwise(FloatNear(1e-6F), wanted.velocities));
    EXPECT_EQ(got.narrow_weights, rounded({got.weights.begin(), got.weights.begin() + narrow_count}, dtype));
  }
}

TEST(GpuKernels, AnyOverflowSkipsTheUpdate) {
  TWINFUSE_NEED_GPU();
  expect_any_overflow_skips_the_update(Device({}));
}

TEST(GpuKernels, NonFiniteLogitsShow) {
  TWINFUSE_NEED_GPU();
  expect_non_finite_logits_to_show(Device({}));
}

}  // namespace
}  // namespace train
