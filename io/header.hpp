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

inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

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

// The entries fill `data_bytes` with no gap or overlap. An error is a clause that can follow a file's name.
Header parse_header(const std::string& json, std::uint64_t data_bytes);

// Puts wider types first, so that every tensor is aligned.
Header lay_out(const TensorFile& file);
// Padded to a multiple of 8 bytes.
std::string header_text(const Header& header);

}  // namespace twinfuse::io
