#include "fixtures.hpp"

#include <zlib.h>

#include <cstdlib>
#include <fstream>
#include <iomanip>

#include "encoders.hpp"
#include "train_demo/errors.hpp"

namespace train {

Images patterns(std::int64_t count, std::uint64_t seed) {
  constexpr int kSide = 8;
  Images images = random_images(count, {.height = kSide, .width = kSide}, 3, seed);
  auto pixel = images.pixels.begin();
  for (const int label : images.labels) {
    for (int y = 0; y < kSide; ++y) {
      for (int x = 0; x < kSide; ++x, ++pixel) {
        const int phase = (label == 1 ? 0 : y) + (label == 0 ? 0 : x);
        *pixel = static_cast<std::uint8_t>(phase % 2 * 128 + *pixel / 2);
      }
    }
  }
  return images;
}

std::string header(const std::vector<std::uint32_t>& words) {
  std::string bytes;
  for (const std::uint32_t word : words) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(word >> shift);
  }
  return bytes;
}

std::string images_file(const Images& images) {
  return header({0x803, static_cast<std::uint32_t>(images.count()),
                 static_cast<std::uint32_t>(images.shape.height),
                 static_cast<std::uint32_t>(images.shape.width)}) +
         std::string(images.pixels.begin(), images.pixels.end());
}

std::string labels_file(const Images& images) {
  return header({0x801, static_cast<std::uint32_t>(images.count())}) +
         std::string(images.labels.begin(), images.labels.end());
}

std::string gzipped(const std::string& contents) {
  const TemporaryFolder folder;
  gzFile file = gzopen((folder.path() / "packed").c_str(), "wb");
  EXPECT_EQ(gzfwrite(contents.data(), 1, contents.size(), file), contents.size());
  EXPECT_EQ(gzclose(file), Z_OK);
  return folder.read("packed");
}

Images one_of(const Images& images, std::int64_t index) {
  const auto first = images.pixels.begin() + index * images.shape.elements();
  return {images.shape, {first, first + images.shape.elements()}, {images.labels[index]}};
}

std::string png_file(const Images& images, std::int64_t index) {
  return encode_png(one_of(images, index),
                    {.type = images.shape.channels == 1 ? PngType::kGrey : PngType::kColour});
}

std::string jpeg_file(const Images& images, std::int64_t index) {
  return encode_jpeg(one_of(images, index), {});
}

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "twinfuse-train-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("The folder ", name, " could not be made.");
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void TemporaryFolder::write(const std::string& name, const std::string& contents) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  EXPECT_TRUE(std::ofstream(path_ / name, std::ios::binary) << contents << std::flush);
}

std::string TemporaryFolder::read(const std::string& name) const {
  std::ostringstream contents;
  contents << std::ifstream(path_ / name, std::ios::binary).rdbuf();
  return contents.str();
}

void TemporaryFolder::write_dataset(const Images& training, const Images& test) const {
  write(kTrainImages, images_file(training));
  write(kTrainLabels, labels_file(training));
  write(kTestImages, images_file(test));
  write(kTestLabels, labels_file(test));
}

void TemporaryFolder::write_pngs(const std::string& subfolder, const Images& images) const {
  for (std::int64_t i = 0; i < images.count(); ++i) {
    const std::string name = text(images.labels[i], "/", std::setfill('0'), std::setw(5), i, ".png");
    write(std::filesystem::path(subfolder) / name, png_file(images, i));
  }
}

}  // namespace train
