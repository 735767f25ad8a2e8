// The first byte has flags: bit 0 for CIFAR-100, and in the next two a number of records. The rest is tried
// as class names and as a file of records, for which it is repeated up to that number unless that is zero.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "harness.hpp"
#include "train_demo/data/cifar.hpp"
#include "train_demo/data/limits.hpp"

namespace twinfuse::test {
namespace {

using train::Cifar;

constexpr std::size_t kPlane = 1024, kImage = 3 * kPlane;

std::size_t record_bytes(Cifar kind) { return kImage + (kind == Cifar::k10 ? 1 : 2); }

// The format in its plainest reading. Nothing if the file is wrong.
std::optional<train::Images> decode(std::string_view bytes, Cifar kind) {
  if (bytes.empty() || bytes.size() % record_bytes(kind) != 0) return std::nullopt;
  train::Images images;
  for (; !bytes.empty(); bytes.remove_prefix(record_bytes(kind))) {
    const std::size_t planes = record_bytes(kind) - kImage;
    images.labels.push_back(static_cast<std::uint8_t>(bytes[planes - 1]));
    if (images.labels.back() >= static_cast<int>(kind)) return std::nullopt;
    for (std::size_t i = 0; i < kImage; ++i) images.pixels.push_back(bytes[planes + i % 3 * kPlane + i / 3]);
  }
  return images;
}

void fuzz_records(const std::string& bytes, Cifar kind) {
  const std::string path = scratch() / "records";
  scratch().write("records", bytes);
  const auto read = read_or_refusal([&] { return train::read_cifar_file(path, kind); }, path);
  const std::optional<train::Images> right = decode(bytes, kind);
  expect(read.has_value() == right.has_value(), "right files are read, and no others");
  expect(!read || (read->labels == right->labels && read->pixels == right->pixels),
         "the images have the file's labels and pixels");
}

void fuzz_names(const std::string& bytes, Cifar kind) {
  const std::string path = scratch() / "names";
  scratch().write("names", bytes);
  const auto names = read_or_refusal([&] { return train::read_class_names(path, kind); }, path);
  if (!names) return;
  expect(std::ssize(*names) == static_cast<int>(kind), "every class has a name");
  std::string lines = "\n";  // Or a first name that starts with a byte order mark would lose it.
  for (const std::string& name : *names) {
    const auto is_control = [](unsigned char letter) { return letter < ' '; };
    expect(!name.empty() && std::ranges::none_of(name, is_control), "a name can be printed", name);
    const auto dump = [&](auto on_error) { return nlohmann::json(name).dump(-1, ' ', false, on_error); };
    using OnError = nlohmann::json::error_handler_t;
    expect(dump(OnError::ignore) == dump(OnError::replace), "a name is UTF-8", name);
    lines += name + "\n";
  }
  if (std::ssize(lines) > train::kMaxClassNamesBytes) return;  // Escapes made it longer.
  scratch().write("names", lines);
  expect(train::read_class_names(path, kind) == *names, "written names read the same", lines);
}

}  // namespace

void fuzz(const std::string& input) {
  if (input.empty()) return;
  const Cifar kind = (input[0] & 1) == 0 ? Cifar::k10 : Cifar::k100;
  const std::size_t wanted = (input[0] >> 1 & 3) * record_bytes(kind);
  std::string bytes = input.substr(1);
  fuzz_names(bytes, kind);
  if (wanted > 0 && !bytes.empty()) {
    while (bytes.size() < wanted) bytes += bytes;
    bytes.resize(wanted);
  }
  fuzz_records(bytes, kind);
}

}  // namespace twinfuse::test
