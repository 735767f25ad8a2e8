// The largest data that is read. Larger is refused before memory is taken for it.
#pragma once

#include <cstdint>

namespace train {

// One JPEG or PNG file.
constexpr std::int64_t kMaxImageSide = 1 << 15;
constexpr std::int64_t kMaxImagePixels = 1 << 26;
constexpr std::int64_t kMaxImageFileBytes = 1 << 28;
constexpr int kMaxJpegScans = 100;  // Each costs a pass over the image. Encoders write about ten.

// An image as the network gets it, which is also as an MNIST-format file has it.
constexpr int kMaxInputSide = 4096;

// One split.
constexpr std::int64_t kMaxImageCount = 1 << 25;
constexpr std::int64_t kMaxBytesInMemory = std::int64_t{1} << 32;

constexpr std::int64_t kMaxClassCount = 1 << 16;
constexpr std::int64_t kMaxClassNamesBytes = 1 << 16;
constexpr int kMaxFolderDepth = 32;

}  // namespace train
