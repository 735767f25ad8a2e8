#include "train_demo/data/image_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>
#include <system_error>

#include "train_demo/data/images.hpp"
#include "train_demo/data/names.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

struct Format {
  const char* name;
  std::size_t offset;
  std::string_view signature;
  std::unique_ptr<Decoder> (*open)(std::span<const std::uint8_t>) = nullptr;
};

constexpr std::size_t kSignatureBytes = 12;
constexpr std::array<Format, 9> kFormats{{{"JPEG", 0, "\xff\xd8\xff", open_jpeg},
                                          {"PNG", 0, "\x89PNG", open_png},
                                          {"GIF", 0, "GIF8"},
                                          {"WebP", 8, "WEBP"},
                                          {"TIFF", 0, "II*\0"sv},
                                          {"TIFF", 0, "MM\0*"sv},
                                          {"HEIC", 4, "ftyphei"},
                                          {"AVIF", 4, "ftypavi"},
                                          {"JPEG 2000", 4, "jP  \r\n"}}};
constexpr std::array<std::string_view, 17> kImageExtensions{"jpg",  "jpeg", "jpe", "jfif", "png",  "bmp",
                                                            "gif",  "webp", "tif", "tiff", "heic", "heif",
                                                            "avif", "jp2",  "jxl", "ppm",  "pgm"};

const Format* format_of(std::span<const std::uint8_t> bytes) {
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const auto* format = std::ranges::find_if(kFormats, [&](const Format& each) {
    return start.substr(std::min(each.offset, start.size())).starts_with(each.signature);
  });
  return format == kFormats.end() ? nullptr : format;
}

class OpenFile {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit OpenFile(const fs::path& path)
      : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) throw_errno();
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  std::int64_t size() const {
    struct stat status = {};
    if (fstat(descriptor_, &status) != 0) throw_errno();
    if (!S_ISREG(status.st_mode)) throw BadImage("it is not a regular file");
    return status.st_size;
  }

  // Fewer if the file is shorter.
  std::vector<std::uint8_t> first(std::size_t count) const {
    std::vector<std::uint8_t> bytes(count);
    std::size_t filled = 0;
    while (filled < count) {
      const ssize_t more = pread(descriptor_, &bytes[filled], count - filled, static_cast<off_t>(filled));
      if (more == 0) break;
      if (more < 0 && errno != EINTR) throw_errno();
      if (more > 0) filled += more;
    }
    bytes.resize(filled);
    return bytes;
  }

 private:
  [[noreturn]] void throw_errno() const {
    const int error = errno;
    const std::string cause = std::generic_category().message(error);
    // Not the file's fault, and skipping it would make the run depend on chance.
    if (error == EMFILE || error == ENFILE || error == ENOMEM) {
      fail(in_quotes(path_), " cannot be read: ", cause, ".");
    }
    throw BadImage("it cannot be read (", cause, ")");
  }

  const fs::path& path_;
  int descriptor_;
};

}  // namespace

bool has_image_extension(const fs::path& path) {
  return std::ranges::find(kImageExtensions, extension_of(path.filename().native())) !=
         kImageExtensions.end();
}

bool looks_like_image(const fs::path& path) {
  if (has_image_extension(path)) return true;
  try {
    return format_of(OpenFile(path).first(kSignatureBytes)) != nullptr;
  } catch (const BadImage&) {
    return false;
  }
}

ImageFile::ImageFile(const fs::path& path) {
  const OpenFile file(path);
  const std::int64_t size = file.size();
  if (size == 0) throw BadImage("it is empty");
  if (size > kMaxImageFileBytes)
    throw BadImage("it has ", size, " bytes, and the limit is ", kMaxImageFileBytes);
  const Format* format = format_of(file.first(kSignatureBytes));
  if (format == nullptr) throw BadImage("it is neither JPEG nor PNG");
  if (format->open == nullptr) throw BadImage("it is in ", format->name, " format, not JPEG or PNG");
  bytes_ = file.first(size);
  decoder_ = format->open(bytes_);
}

Size ImageFile::size() const { return decoder_->orientation().turn(decoder_->size()); }

void ImageFile::render(const ImageShape& shape, std::optional<std::uint64_t> random, std::uint8_t* pixels) {
  const Orientation orientation = decoder_->orientation();
  const Size upright = orientation.turn(decoder_->size());
  const Size output{.width = shape.width, .height = shape.height};
  const Box crop = random ? random_crop(upright, output, *random) : central_crop(upright, output);
  const bool flip = random && *random % 2 == 1;

  // Turning, flipping and converting come last, when there are few pixels left.
  const Size stored = orientation.turn(output);
  const Bitmap bitmap = decoder_->decode(orientation.stored(crop, upright), stored);
  const std::vector<std::uint8_t> resized = resize(bitmap, stored);
  const int channels = bitmap.channels;
  const int x_step = channels * (orientation.transpose ? stored.width : 1);
  const int y_step = channels * (orientation.transpose ? 1 : stored.width);
  const bool mirror_x = orientation.mirror_x != flip;
  const int output_channels = shape.channels;
  for (int y = 0; y < output.height; ++y) {
    const std::uint8_t* row = &resized[(orientation.mirror_y ? output.height - 1 - y : y) * y_step];
    for (int x = 0; x < output.width; ++x, pixels += output_channels) {
      convert_pixel(row + (mirror_x ? output.width - 1 - x : x) * x_step, channels, pixels, output_channels);
    }
  }
}

}  // namespace train
