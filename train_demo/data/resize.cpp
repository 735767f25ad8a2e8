#include "train_demo/data/resize.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace train {
namespace {

// Along one axis, each output pixel is a weighted sum of `taps` neighbours.
struct Filter {
  int origin = 0;  // The first pixel that is read.
  int length = 0;  // How many are.
  int taps = 0;
  std::vector<int> first = {};      // [outputs], counted from `origin`.
  std::vector<float> weights = {};  // [outputs, taps]
};

Filter make_filter(Interval source, int outputs) {
  const double step = (source.end - source.begin) / outputs;
  const double radius = std::max(step, 1.0);
  Filter filter{.origin = static_cast<int>(source.begin)};
  filter.length = static_cast<int>(std::ceil(source.end)) - filter.origin;
  filter.taps = std::min(static_cast<int>(std::ceil(2 * radius)), filter.length);
  filter.first.resize(outputs);
  filter.weights.resize(static_cast<std::size_t>(outputs) * filter.taps);
  for (int i = 0; i < outputs; ++i) {
    const double centre = source.begin - filter.origin + (i + 0.5) * step - 0.5;
    const int first = static_cast<int>(std::floor(centre - radius)) + 1;
    filter.first[i] = std::clamp(first, 0, filter.length - filter.taps);
    const auto weight = [&](int tap) {
      return std::max(0.0, radius - std::abs(filter.first[i] + tap - centre));
    };
    double sum = 0;
    for (int tap = 0; tap < filter.taps; ++tap) sum += weight(tap);
    for (int tap = 0; tap < filter.taps; ++tap) {
      filter.weights[i * filter.taps + tap] = static_cast<float>(weight(tap) / sum);
    }
  }
  return filter;
}

// A colour pixel is summed as four floats, which is one vector, so `row` needs a spare one at its end.
template <int kChannels>
void filter_row(const Filter& filter, const float* row, std::uint8_t* output) {
  constexpr int kLanes = kChannels == 1 ? 1 : 4;
  const int taps = filter.taps;
  const float* weights = filter.weights.data();
  for (const int first : filter.first) {
    std::array<float, kLanes> sums;
    sums.fill(0.5F);  // So that truncating rounds.
    const float* pixel = row + first * kChannels;
    for (int tap = 0; tap < taps; ++tap, pixel += kChannels, ++weights) {
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += *weights * pixel[lane];
    }
    for (int c = 0; c < kChannels; ++c) *output++ = std::min(static_cast<int>(sums[c]), 255);
  }
}

}  // namespace

std::vector<std::uint8_t> resize(const Bitmap& bitmap, Size output) {
  const Filter across = make_filter(bitmap.x, output.width);
  const Filter down = make_filter(bitmap.y, output.height);
  const int values = across.length * bitmap.channels;
  const std::size_t output_row_bytes = output.width * bitmap.channels;
  std::vector<std::uint8_t> pixels(output.height * output_row_bytes);
  // Rows are combined first, as that vectorizes well and leaves fewer of them to the slower pass.
  std::vector<float> row(values + 1);
  for (int y = 0; y < output.height; ++y) {
    std::ranges::fill(row, 0.0F);
    for (int tap = 0; tap < down.taps; ++tap) {
      const float weight = down.weights[y * down.taps + tap];
      if (weight == 0) continue;
      const std::uint8_t* source = &bitmap.pixels[(down.origin + down.first[y] + tap) * bitmap.row_bytes +
                                                  across.origin * bitmap.channels];
      for (int i = 0; i < values; ++i) row[i] += weight * static_cast<float>(source[i]);
    }
    (bitmap.channels == 1 ? filter_row<1> : filter_row<3>)(across, row.data(), &pixels[y * output_row_bytes]);
  }
  return pixels;
}

}  // namespace train
