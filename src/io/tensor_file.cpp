#include "twinfuse/tensor_file.hpp"

#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/text.hpp"
#include "io/atomic_file.hpp"
#include "io/header.hpp"
#include "io/host_tensor.hpp"

namespace twinfuse {
namespace {

using core::require;

// Nothing larger than the file is allocated, whatever its header claims.
TensorFile read_file(const std::filesystem::path& path) {
  std::error_code error;
  const bool regular = std::filesystem::is_regular_file(path, error);
  require(regular, error ? error.message() : "it is not a regular file");
  const std::uint64_t size = std::filesystem::file_size(path, error);
  require(!error, error.message());
  std::ifstream in(path, std::ios::binary);
  if (!in) core::fail(ErrorCode::kInvalidArgument, std::generic_category().message(errno));
  const auto read = [&](void* to, std::uint64_t bytes) {
    require(in.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes)).good(),
            "reading stopped before its end");
  };

  std::uint64_t header_bytes = 0;
  require(size >= sizeof header_bytes, "it has ", size, " bytes, too few for a safetensors file");
  read(&header_bytes, sizeof header_bytes);
  const std::uint64_t rest = size - sizeof header_bytes;
  io::require_within_limits(size, header_bytes);
  require(header_bytes <= rest, "it is cut short, with ", rest, " of its header's ", header_bytes, " bytes");
  std::string json(header_bytes, ' ');
  read(json.data(), header_bytes);

  io::Header header = io::parse_header(json, rest - header_bytes);
  TensorFile file{.metadata = std::move(header.metadata)};
  for (const io::Entry& entry : header.entries) {
    HostTensor& tensor = file.tensors[entry.name] = io::make_tensor(entry.shape, entry.dtype);
    read(tensor.bytes.data(), tensor.bytes.size());
  }
  return file;
}

}  // namespace

TensorFile read_tensor_file(const std::filesystem::path& path) {
  try {
    return read_file(path);
  } catch (const Error& error) {
    core::fail(error.code(), "Cannot read '", path.string(), "': ", error.what(), ".");
  }
}

void write_tensor_file(const std::filesystem::path& path, const TensorFile& file) {
  for (const auto& [name, tensor] : file.tensors) io::require_whole(tensor, name);
  io::Header header;
  std::string json;
  try {
    header = io::lay_out(file);
    json = io::header_text(header);
  } catch (const Error& error) {
    core::fail(error.code(), "Cannot write '", path.string(), "': ", error.what(), ".");
  }
  const std::uint64_t header_bytes = json.size();
  std::vector<std::span<const std::byte>> pieces{std::as_bytes(std::span(&header_bytes, 1)),
                                                 std::as_bytes(std::span(json))};
  for (const io::Entry& entry : header.entries) pieces.emplace_back(file.tensors.at(entry.name).bytes);
  io::write_atomically(path, pieces);
}

}  // namespace twinfuse
