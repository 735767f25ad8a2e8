#include "train_demo/data/input_file.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <new>
#include <system_error>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr std::size_t kChunkBytes = 1 << 16;
constexpr std::array<std::uint8_t, 2> kGzipMagic{0x1f, 0x8b};
constexpr int kGzipWindow = 16 + MAX_WBITS;
constexpr std::uint64_t kBestDeflateRatio = 1032;

}  // namespace

InputFile::InputFile(const std::filesystem::path& path) : name_(in_quotes(path)) {
  std::error_code error;
  most_bytes_ = std::filesystem::file_size(path, error);
  if (error) refuse(name_, " cannot be read as a file: ", error.message(), ".");
  file_.open(path, std::ios::binary);
  if (!file_) refuse(name_, " cannot be opened: ", std::generic_category().message(errno), ".");

  std::array<std::uint8_t, 2> magic{};
  read_raw(magic);
  file_.clear();
  file_.seekg(0);
  gzipped_ = magic == kGzipMagic;
  if (!gzipped_) return;
  most_bytes_ *= kBestDeflateRatio;
  compressed_.resize(kChunkBytes);
  if (inflateInit2(&inflater_, kGzipWindow) != Z_OK) throw std::bad_alloc();
}

InputFile::~InputFile() {
  if (gzipped_) inflateEnd(&inflater_);
}

std::size_t InputFile::read(std::span<std::uint8_t> bytes) {
  return gzipped_ ? read_inflated(bytes) : read_raw(bytes);
}

std::size_t InputFile::read_raw(std::span<std::uint8_t> bytes) {
  file_.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  if (file_.bad()) refuse(name_, " cannot be read: ", std::generic_category().message(errno), ".");
  return file_.gcount();
}

std::size_t InputFile::read_inflated(std::span<std::uint8_t> bytes) {
  std::size_t filled = 0;
  while (filled < bytes.size()) {
    if (inflater_.avail_in == 0) {
      inflater_.next_in = compressed_.data();
      inflater_.avail_in = static_cast<uInt>(read_raw(compressed_));
    }
    if (between_members_) {
      if (inflater_.avail_in == 0) break;
      if (*inflater_.next_in != kGzipMagic[0]) refuse(name_, " has trailing bytes after its gzip data.");
      inflateReset(&inflater_);
    }
    inflater_.next_out = bytes.data() + filled;
    inflater_.avail_out = static_cast<uInt>(std::min(bytes.size() - filled, kChunkBytes));
    const int status = inflate(&inflater_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    // There is room for output, so this can only mean that the input ran out.
    if (status == Z_BUF_ERROR) refuse(name_, " is cut short in the middle of its gzip data.");
    if (status != Z_OK && status != Z_STREAM_END) {
      refuse(name_, " is corrupt: ", inflater_.msg != nullptr ? inflater_.msg : zError(status), ".");
    }
    between_members_ = status == Z_STREAM_END;
    filled = inflater_.next_out - bytes.data();
  }
  return filled;
}

}  // namespace train
