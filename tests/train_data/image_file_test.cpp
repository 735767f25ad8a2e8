#include "train_demo/data/image_file.hpp"

#include <sys/stat.h>
#include <zlib.h>

#include <array>
#include <cmath>

#include "encoders.hpp"
#include "fixtures.hpp"
#include "train_demo/data/loader.hpp"

namespace train {
namespace {

using Bytes = std::vector<std::uint8_t>;
using testing::ElementsAre;

Images row(int channels, const Bytes& pixels) {
  return {{.height = 1, .width = static_cast<int>(pixels.size()) / channels, .channels = channels}, pixels};
}

// Smooth, and unlike itself when shifted, mirrored or turned.
Images waves(int height, int width, int channels) {
  Images image{.shape = {height, width, channels}, .labels = {0}};
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      for (int c = 0; c < channels; ++c) {
        image.pixels.push_back(128 + 60 * std::sin(4.0 * x / width + c) +
                               50 * std::sin(3.0 * y / height - c));
      }
    }
  }
  return image;
}

int distance(const Bytes& a, const Bytes& b) {
  int most = a.size() == b.size() ? 0 : 256;
  for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) most = std::max(most, std::abs(a[i] - b[i]));
  return most;
}

std::string exif(int orientation, bool big_endian) {
  std::string bytes = big_endian ? std::string("MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\0\0\0", 22)
                                 : std::string("II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\0\0\0\0", 22);
  bytes[big_endian ? 19 : 18] = static_cast<char>(orientation);
  return bytes;
}

class Decoding : public testing::Test {
 protected:
  Bytes decoded(const std::string& file, const ImageShape& shape,
                std::optional<std::uint64_t> random = {}) const {
    folder.write("image", file);
    Bytes pixels(shape.elements());
    ImageFile(path).render(shape, random, pixels.data());
    return pixels;
  }

  void expect_refused(const std::string& cause) const {
    EXPECT_THAT([&] { read_image(path, {8, 8, 3}); }, is_refused(cause, path.string()));
  }

  void expect_refused(const std::string& file, const std::string& cause) const {
    folder.write("image", file);
    expect_refused(cause);
  }

  TemporaryFolder folder;
  std::filesystem::path path = folder.path() / "image";
};

TEST_F(Decoding, LeavesASmallPngUnchanged) {
  for (const int channels : {1, 3}) {
    const Images image = random_images(1, {28, 20, channels}, 2, 1);
    for (const bool interlaced : {false, true}) {
      const PngOptions options{.type = channels == 1 ? PngType::kGrey : PngType::kColour,
                               .interlaced = interlaced};
      EXPECT_EQ(decoded(encode_png(image, options), image.shape), image.pixels);
    }
  }
}

TEST_F(Decoding, ConvertsBetweenGreyAndColour) {
  EXPECT_THAT(decoded(png_file(waves(1, 1, 1)), {1, 1, 3}), ElementsAre(128, 128, 128));
  EXPECT_THAT(decoded(encode_png(row(3, {255, 0, 0, 0, 255, 0, 0, 0, 255}), {}), {1, 3, 1}),
              ElementsAre(76, 150, 29));
}

TEST_F(Decoding, ScalesEveryDepthOfPng) {
  const auto grey = [&](int depth, const Images& image) {
    return decoded(encode_png(image, {.type = PngType::kGrey, .depth = depth}), {1, 2, 1});
  };
  EXPECT_THAT(grey(1, row(1, {0, 1})), ElementsAre(0, 255));
  EXPECT_THAT(grey(2, row(1, {1, 2})), ElementsAre(85, 170));
  EXPECT_THAT(grey(4, row(1, {1, 15})), ElementsAre(17, 255));
  EXPECT_THAT(grey(16, row(2, {0x01, 0xff, 0xff, 0xff})), ElementsAre(2, 255));
  EXPECT_THAT(decoded(encode_png(row(6, {9, 9, 80, 80, 200, 200}), {.depth = 16}), {1, 1, 3}),
              ElementsAre(9, 80, 200));
}

TEST_F(Decoding, LaysWhatIsTransparentOnWhite) {
  EXPECT_THAT(decoded(encode_png(row(4, {0, 100, 255, 51, 1, 2, 3, 255}), {.type = PngType::kColourAlpha}),
                      {1, 2, 3}),
              ElementsAre(204, 224, 255, 1, 2, 3));
  EXPECT_THAT(decoded(encode_png(row(2, {7, 0, 7, 255}), {.type = PngType::kGreyAlpha}), {1, 2, 1}),
              ElementsAre(255, 7));
  EXPECT_THAT(decoded(encode_png(row(1, {7, 8}), {.type = PngType::kGrey, .transparent_grey = 8}), {1, 2, 1}),
              ElementsAre(7, 255));
  PngOptions options{.type = PngType::kPalette, .depth = 2, .palette = {1, 2, 3, 4, 5, 6}};
  EXPECT_THAT(decoded(encode_png(row(1, {1, 0}), options), {1, 2, 3}), ElementsAre(4, 5, 6, 1, 2, 3));
  options.palette_alpha = {0};
  EXPECT_THAT(decoded(encode_png(row(1, {1, 0}), options), {1, 2, 3}), ElementsAre(4, 5, 6, 255, 255, 255));
}

TEST_F(Decoding, CropsAndShrinksAJpegAsItDoesAPng) {
  for (const int channels : {1, 3}) {
    const Images image = waves(203, 301, channels);
    const std::string png =
        encode_png(image, {.type = channels == 1 ? PngType::kGrey : PngType::kColour, .interlaced = true});
    for (const JpegOptions& options :
         {JpegOptions{}, {.chroma_step = 2}, {.chroma_step = 2, .progressive = true}}) {
      const std::string jpeg = encode_jpeg(image, options);
      for (const int side : {8, 20, 40, 100}) {
        for (std::uint64_t bits = 0; bits < 4; ++bits) {
          const ImageShape shape{side, side, 3};
          EXPECT_LE(distance(decoded(jpeg, shape, bits), decoded(png, shape, bits)), 4)
              << side << " " << bits;
        }
      }
    }
  }
}

TEST_F(Decoding, MixesTheInksOfCmyk) {
  const Images inverted = row(4, {255, 100, 0, 153});
  for (const std::string& file : {encode_jpeg(inverted, {}), encode_jpeg(inverted, {.ycck = true}),
                                  encode_jpeg(row(4, {0, 155, 255, 102}), {.adobe_marker = false})}) {
    EXPECT_LE(distance(decoded(file, {1, 1, 3}), {153, 60, 0}), 2);
  }
}

TEST_F(Decoding, TurnsAnImageUpright) {
  const Images stored{{2, 3, 1}, {10, 20, 30, 40, 50, 60}};
  const std::array<Bytes, 8> upright{{{10, 20, 30, 40, 50, 60},
                                      {30, 20, 10, 60, 50, 40},
                                      {60, 50, 40, 30, 20, 10},
                                      {40, 50, 60, 10, 20, 30},
                                      {10, 40, 20, 50, 30, 60},
                                      {40, 10, 50, 20, 60, 30},
                                      {60, 30, 50, 20, 40, 10},
                                      {30, 60, 20, 50, 10, 40}}};
  for (int value = 1; value <= 8; ++value) {
    const Images wanted{value <= 4 ? ImageShape{2, 3, 1} : ImageShape{3, 2, 1}, upright[value - 1], {0}};
    const std::string png = encode_png(stored, {.type = PngType::kGrey, .exif = exif(value, true)});
    EXPECT_EQ(decoded(png, wanted.shape), wanted.pixels) << value;
    EXPECT_LE(
        distance(decoded(encode_jpeg(stored, {.exif = exif(value, false)}), wanted.shape), wanted.pixels), 2);
    for (std::uint64_t bits = 0; bits < 8; ++bits) {
      EXPECT_LE(distance(decoded(png, {70, 70, 1}, bits), decoded(png_file(wanted), {70, 70, 1}, bits)), 1);
    }
  }
  for (std::size_t size = 1; size < 20; ++size) {
    const std::string jpeg = encode_jpeg(stored, {.exif = exif(3, true).substr(0, size)});
    EXPECT_LE(distance(decoded(jpeg, stored.shape), stored.pixels), 2);
  }
}

TEST_F(Decoding, FlipsForOddBits) {
  const std::string png = encode_png({{2, 2, 1}, {0, 90, 0, 90}}, {.type = PngType::kGrey});
  EXPECT_THAT(decoded(png, {2, 2, 1}, 0), ElementsAre(0, 90, 0, 90));
  EXPECT_THAT(decoded(png, {2, 2, 1}, 1), ElementsAre(90, 0, 90, 0));
}

TEST_F(Decoding, PassesOverDataAfterTheEnd) {
  const Images image = waves(16, 16, 3);
  EXPECT_LE(distance(decoded(jpeg_file(image) + "a video", image.shape), image.pixels), 4);
}

TEST_F(Decoding, RefusesACutOrDamagedFile) {
  const Images image = random_images(1, {40, 10, 3}, 2, 1);
  const std::string jpeg = jpeg_file(image);
  std::string png = png_file(image);
  for (const std::string& whole : {jpeg, png, encode_jpeg(image, {.progressive = true})}) {
    for (std::size_t size = 4; size < whole.size() - 12; size += 23) {
      expect_refused(whole.substr(0, size), "cut short");
    }
  }
  expect_refused(jpeg.substr(0, 700) + "\xff\xd9", "libjpeg cannot decode it");
  png[png.size() - 30] ^= 1;
  expect_refused(png, "libpng cannot decode it");
}

TEST_F(Decoding, RefusesWhatIsNotJpegOrPng) {
  expect_refused("No such file");
  expect_refused("", "it is empty");
  expect_refused("<html>", "neither JPEG nor PNG");
  expect_refused("RIFF1234WEBPVP8 ", "WebP");
  std::filesystem::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  expect_refused("not a regular file");
}

TEST_F(Decoding, RefusesWhatIsBeyondTheLimits) {
  const Images image = waves(8, 8, 3);
  for (const auto& [width, height] : {std::pair{32769U, 1U}, std::pair{8193U, 8192U}}) {
    const std::string cause = text("it has ", width, "x", height, " pixels");
    std::string png = png_file(image).replace(16, 8, header({width, height}));
    const auto checksum = static_cast<std::uint32_t>(crc32(0, reinterpret_cast<const Bytef*>(&png[12]), 17));
    expect_refused(png.replace(29, 4, header({checksum})), cause);
    std::string jpeg = jpeg_file(image);
    expect_refused(jpeg.replace(jpeg.find("\xff\xc0") + 5, 4, header({height << 16U | width})), cause);
  }
  expect_refused(encode_jpeg(image, {.scan_per_coefficient = true}), "100 progressive scans");
  std::filesystem::resize_file(path, kMaxImageFileBytes + 1);
  expect_refused("the limit is 268435456");
}

}  // namespace
}  // namespace train
