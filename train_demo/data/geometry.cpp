#include "train_demo/data/geometry.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "train_demo/step_math.hpp"

namespace train {
namespace {

bool is_small(Size output) { return std::max(output.width, output.height) <= kSmallOutputSide; }

double aspect_of(Size size) { return static_cast<double>(size.width) / size.height; }

int rounded(double length) { return std::max(1, static_cast<int>(std::lround(length))); }

// `share` of each side of the largest box whose width is `aspect` times its height.
Box centred(Size image, double aspect, double share) {
  const int width = rounded(share * std::min<double>(image.width, image.height * aspect));
  const int height = rounded(share * std::min<double>(image.height, image.width / aspect));
  return {.x = (image.width - width) / 2, .y = (image.height - height) / 2, .width = width, .height = height};
}

}  // namespace

Box Orientation::stored(Box box, Size upright) const {
  if (mirror_x) box.x = upright.width - box.x - box.width;
  if (mirror_y) box.y = upright.height - box.y - box.height;
  return transpose ? Box{.x = box.y, .y = box.x, .width = box.height, .height = box.width} : box;
}

Orientation exif_orientation(std::span<const std::uint8_t> exif) {
  constexpr std::uint64_t kOrientationTag = 0x0112;
  constexpr std::uint64_t kEntryBytes = 12;  // Tag (2), type (2), count (4) and value (4).
  constexpr std::array<Orientation, 8> kByValue{{{},
                                                 {.mirror_x = true},
                                                 {.mirror_x = true, .mirror_y = true},
                                                 {.mirror_y = true},
                                                 {.transpose = true},
                                                 {.mirror_x = true, .transpose = true},
                                                 {.mirror_x = true, .mirror_y = true, .transpose = true},
                                                 {.mirror_y = true, .transpose = true}}};
  // Zero beyond the end.
  const auto number = [&](std::uint64_t at, int bytes) {
    std::uint64_t value = 0;
    if (at + bytes > exif.size()) return value;
    for (int i = 0; i < bytes; ++i) value = value << 8U | exif[at + (exif[0] == 'M' ? i : bytes - 1 - i)];
    return value;
  };
  if (number(2, 2) != 42) return {};
  const std::uint64_t directory = number(4, 4);
  for (std::uint64_t i = 0, count = number(directory, 2); i < count; ++i) {
    const std::uint64_t entry = directory + 2 + i * kEntryBytes;
    const std::uint64_t value = number(entry + 8, 2);
    if (number(entry, 2) == kOrientationTag && value >= 1 && value <= 8) return kByValue[value - 1];
  }
  return {};
}

Box central_crop(Size image, Size output) {
  return centred(image, aspect_of(output), is_small(output) ? 1 : 0.875);
}

Box random_crop(Size image, Size output, std::uint64_t bits) {
  constexpr int kTries = 10;
  constexpr double kMostStretch = 4.0 / 3;
  const auto uniform = [&] { return static_cast<double>((bits = scramble(bits)) >> 11U) * 0x1p-53; };
  const double least_share = is_small(output) ? 0.64 : 0.08;
  const double wanted = aspect_of(output);
  for (int i = 0; i < kTries; ++i) {
    const double area = std::lerp(least_share, 1.0, uniform()) * image.width * image.height;
    const double aspect = wanted * std::pow(kMostStretch, 2 * uniform() - 1);
    const int width = rounded(std::sqrt(area * aspect));
    const int height = rounded(std::sqrt(area / aspect));
    if (width > image.width || height > image.height) continue;
    return {.x = static_cast<int>(uniform() * (image.width - width + 1)),
            .y = static_cast<int>(uniform() * (image.height - height + 1)),
            .width = width,
            .height = height};
  }
  return centred(image, std::clamp(aspect_of(image), wanted / kMostStretch, wanted * kMostStretch), 1);
}

}  // namespace train
