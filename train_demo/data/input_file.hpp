#pragma once

#include <zlib.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <vector>

namespace train {

// Reads a file that is plain or, going by its first bytes, gzipped. Any damage is refused as bad input.
// It inflates by itself, because gzread passes over garbage after the compressed data.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  // Returns how many bytes it filled, which is all of them unless the contents have ended.
  std::size_t read(std::span<std::uint8_t> bytes);

  // No file of this size has more contents than this.
  std::uint64_t most_bytes() const { return most_bytes_; }
  bool gzipped() const { return gzipped_; }
  // The quoted path, for messages.
  const std::string& name() const { return name_; }

 private:
  std::size_t read_raw(std::span<std::uint8_t> bytes);
  std::size_t read_inflated(std::span<std::uint8_t> bytes);

  std::string name_;
  std::ifstream file_;
  std::uint64_t most_bytes_ = 0;
  bool gzipped_ = false;
  bool between_members_ = false;  // A gzip file may hold several streams, one after the other.
  z_stream inflater_ = {};
  std::vector<std::uint8_t> compressed_;
};

}  // namespace train
