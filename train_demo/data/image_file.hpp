// One JPEG or PNG file, whatever its name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "train_demo/data/decoder.hpp"
#include "train_demo/step_math.hpp"

namespace train {

// Whether the name or else the first bytes are an image's, even in a format that is not decoded.
bool looks_like_image(const std::filesystem::path& path);
bool has_image_extension(const std::filesystem::path& path);

// Throws BadImage if the file is at fault.
class ImageFile {
 public:
  explicit ImageFile(const std::filesystem::path& path);

  // When upright.
  Size size() const;

  // Writes [H, W, C], once. With `random` bits the crop and the flip are random, and without them central.
  void render(const ImageShape& shape, std::optional<std::uint64_t> random, std::uint8_t* pixels);

 private:
  std::vector<std::uint8_t> bytes_;
  std::unique_ptr<Decoder> decoder_;
};

}  // namespace train
