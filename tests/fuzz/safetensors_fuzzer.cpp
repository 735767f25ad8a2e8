// An input that starts with '{' is a header, a line break and the data, so that mutations need not keep the
// header's size right. Any other is a whole file.
#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "harness.hpp"
#include "twinfuse/tensor_file.hpp"

namespace twinfuse::test {
namespace {

std::string file_bytes(const std::string& input) {
  if (!input.starts_with('{')) return input;
  const std::uint64_t size = std::min(input.find('\n'), input.size());
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + std::string(input).erase(size, 1);
}

// The format in its plainest reading, for a file that is known to be right.
void expect_holds(const std::string& bytes, const TensorFile& file) {
  std::uint64_t size = 0;
  std::memcpy(&size, bytes.data(), sizeof size);
  nlohmann::json header = nlohmann::json::parse(bytes.substr(sizeof size, size));
  const std::string data = bytes.substr(sizeof size + size);
  const nlohmann::json metadata = header["__metadata__"];
  expect(metadata.empty() ? file.metadata.empty() : metadata == nlohmann::json(file.metadata),
         "the metadata is the header's");
  expect(header.size() - 1 == file.tensors.size(), "every tensor is there");
  std::vector<bool> used(data.size());
  for (const auto& [name, tensor] : file.tensors) {
    const nlohmann::json& entry = header.at(name);
    const std::size_t begin = entry.at("data_offsets").at(0), end = entry.at("data_offsets").at(1);
    const auto same_letter = [](char upper, char lower) { return std::tolower(upper) == lower; };
    expect(std::ranges::equal(entry.at("dtype").get<std::string>(), to_string(tensor.dtype), same_letter) &&
               entry.at("shape") == nlohmann::json(tensor.shape),
           "a tensor has its entry's type and shape", name);
    expect(std::ssize(tensor.values()) == element_count(tensor.shape) &&
               std::ranges::equal(tensor.bytes, std::as_bytes(std::span(data).subspan(begin, end - begin))),
           "a tensor has its entry's bytes", name);
    for (std::size_t i = begin; i < end; ++i) {
      expect(!used[i], "no tensors overlap", name);
      used[i] = true;
    }
  }
  expect(std::ranges::count(used, false) == 0, "every byte belongs to a tensor");
}

}  // namespace

void fuzz(const std::string& input) {
  const std::string bytes = file_bytes(input), path = scratch() / "in", copy = scratch() / "out";
  scratch().write("in", bytes);
  const std::optional<TensorFile> file = read_or_refusal([&] { return read_tensor_file(path); }, path);
  if (!file) return;
  expect_holds(bytes, *file);
  write_tensor_file(copy, *file);
  expect_holds(scratch().read("out"), *file);
  expect_holds(bytes, read_tensor_file(copy));
}

}  // namespace twinfuse::test
