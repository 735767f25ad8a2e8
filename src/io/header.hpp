// The JSON header of a safetensors file. A file is 8 bytes for the header's size, the header, then the data.
#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "twinfuse/tensor_file.hpp"

namespace twinfuse::io {

static_assert(std::endian::native == std::endian::little,
              "Files are little-endian and are copied as they are.");

// docs/limits.md states these.
inline constexpr std::uint64_t kMaxFileBytes = std::uint64_t{1} << 36;
inline constexpr std::uint64_t kMaxHeaderBytes = 1 << 24;
inline constexpr std::size_t kMaxTensors = 1 << 16, kMaxMetadata = 1 << 16, kMaxFields = 64, kMaxRank = 64;
inline constexpr std::int64_t kMaxElements = (std::int64_t{1} << 31) - 1;

struct Entry {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape = {};
  std::uint64_t begin = 0, end = 0;  // Bytes from the start of the data.
};

struct Header {
  std::vector<Entry> entries;  // In the order of their data.
  std::map<std::string, std::string> metadata;
};

// An error from any of these functions is a clause that can follow a file's name.

void require_within_limits(std::uint64_t file_bytes, std::uint64_t header_bytes);
// The entries fill `data_bytes` with no gap or overlap.
Header parse_header(const std::string& json, std::uint64_t data_bytes);

// Puts wider types first, so that every tensor is aligned.
Header lay_out(const TensorFile& file);
// Padded to a multiple of 8 bytes. Refuses a header that could not be read back.
std::string header_text(const Header& header);

}  // namespace twinfuse::io
