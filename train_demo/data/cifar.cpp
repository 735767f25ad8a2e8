#include "train_demo/data/cifar.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <system_error>
#include <utility>

#include "train_demo/data/input_file.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

constexpr ImageShape kShape{.height = 32, .width = 32, .channels = 3};
constexpr int kPlaneBytes = kShape.height * kShape.width;
constexpr int kImageBytes = kPlaneBytes * kShape.channels;
constexpr std::size_t kCifar10Batches = 5;

struct KnownFile {
  std::string_view name;
  Cifar kind;
  bool test = false;
};

constexpr std::array<KnownFile, 8> kKnownFiles{{{"data_batch_1.bin", Cifar::k10},
                                                {"data_batch_2.bin", Cifar::k10},
                                                {"data_batch_3.bin", Cifar::k10},
                                                {"data_batch_4.bin", Cifar::k10},
                                                {"data_batch_5.bin", Cifar::k10},
                                                {"test_batch.bin", Cifar::k10, true},
                                                {"train.bin", Cifar::k100},
                                                {"test.bin", Cifar::k100, true}}};

const KnownFile* find_known(std::string_view file_name) {
  const auto* known = std::ranges::find(kKnownFiles, lower_case(file_name), &KnownFile::name);
  return known == kKnownFiles.end() ? nullptr : known;
}

int classes_of(Cifar kind) { return static_cast<int>(kind); }

// A record is the label, after the coarse one in CIFAR-100, and then a red, a green and a blue plane.
int label_bytes(Cifar kind) { return kind == Cifar::k10 ? 1 : 2; }

std::int64_t count_records(const InputFile& file, Cifar kind) {
  const std::uint64_t record_bytes = label_bytes(kind) + kImageBytes;
  if (file.gzipped()) refuse(file.name(), " is gzipped; unpack it first.");
  if (file.most_bytes() == 0) refuse(file.name(), " is empty.");
  if (file.most_bytes() % record_bytes != 0) {
    refuse(file.name(), " is cut short, or not a binary of CIFAR-", classes_of(kind), ": its ",
           file.most_bytes(), " bytes are not whole records of ", record_bytes, ".");
  }
  return static_cast<std::int64_t>(file.most_bytes() / record_bytes);
}

void append_records(InputFile& file, Cifar kind, Images& images) {
  std::vector<std::uint8_t> record(label_bytes(kind) + kImageBytes);
  const std::uint8_t* planes = &record[label_bytes(kind)];
  for (std::int64_t i = 0, count = count_records(file, kind); i < count; ++i) {
    if (file.read(record) < record.size()) refuse(file.name(), " was cut short while it was read.");
    const int label = planes[-1];
    if (label >= classes_of(kind)) {
      refuse("Record ", i + 1, " of ", file.name(), " has the label ", label, ", but those of CIFAR-",
             classes_of(kind), " go only up to ", classes_of(kind) - 1, ".");
    }
    images.labels.push_back(label);
    images.pixels.resize(images.pixels.size() + kImageBytes);
    const std::span image = std::span(images.pixels).last(kImageBytes);
    for (int pixel = 0; pixel < kPlaneBytes; ++pixel) {
      for (int c = 0; c < 3; ++c) image[pixel * 3 + c] = planes[c * kPlaneBytes + pixel];
    }
  }
}

Images read_files(const std::vector<fs::path>& paths, Cifar kind) {
  std::int64_t bytes = 0;
  for (const fs::path& path : paths) {
    bytes += count_records(InputFile(path), kind) * kImageBytes;
    if (bytes > kMaxBytesInMemory) {
      refuse(in_quotes(path), " brings the images to ", bytes, " bytes; the limit is ", kMaxBytesInMemory,
             ".");
    }
  }
  Images images{.shape = kShape};
  images.pixels.reserve(bytes);
  for (const fs::path& path : paths) {
    InputFile file(path);
    append_records(file, kind, images);
  }
  return images;
}

std::vector<std::string> class_names_in(const fs::path& folder, Cifar kind) {
  const fs::path path = folder / (kind == Cifar::k10 ? "batches.meta.txt" : "fine_label_names.txt");
  if (std::error_code ignored; fs::exists(path, ignored)) return read_class_names(path, kind);
  std::vector<std::string> numbers(classes_of(kind));
  for (std::size_t label = 0; label < numbers.size(); ++label) numbers[label] = std::to_string(label);
  return numbers;
}

struct CifarFiles {
  std::vector<fs::path> training;
  std::vector<fs::path> test;
};

PackedImages read_cifar(const CifarFiles& files, Cifar kind) {
  if (files.training.empty()) {
    refuse(in_quotes(files.test[0]), " is for testing, and has no ",
           kind == Cifar::k10 ? "data_batch_1.bin" : "train.bin", " to go with it.");
  }
  std::string format = text("CIFAR-", classes_of(kind), " binaries");
  if (kind == Cifar::k10 && files.training.size() < kCifar10Batches) {
    format += text(" (only ", files.training.size(), " of the ", kCifar10Batches, " training files)");
  }
  const std::string source = in_quotes(files.training[0]);
  return {.format = format,
          .training = read_files(files.training, kind),
          .test = read_files(files.test, kind),
          .classes = class_names_in(files.training[0].parent_path(), kind),
          .pixels_source = source,
          .labels_source = source,
          .test_source = files.test.empty() ? source : in_quotes(files.test[0])};
}

}  // namespace

Images read_cifar_file(const fs::path& path, Cifar kind) { return read_files({path}, kind); }

std::vector<std::string> read_class_names(const fs::path& path, Cifar kind) {
  InputFile file(path);
  std::vector<std::uint8_t> bytes(kMaxClassNamesBytes + 1);
  bytes.resize(file.read(bytes));
  if (std::ssize(bytes) > kMaxClassNamesBytes) {
    refuse(file.name(), " is longer than the limit of ", kMaxClassNamesBytes, " bytes for class names.");
  }
  std::string_view rest(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (rest.find('\0') != std::string_view::npos) refuse(file.name(), " is not UTF-8 text; save it as that.");
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());

  constexpr std::string_view kBlank = " \t\r\n";
  std::vector<std::string> names;
  while (rest.find_first_not_of(kBlank) != std::string_view::npos) {
    rest.remove_prefix(rest.find_first_not_of(kBlank));
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    names.push_back(printable(line.substr(0, line.find_last_not_of(kBlank) + 1)));
    rest.remove_prefix(line.size());
  }
  if (std::ssize(names) != classes_of(kind)) {
    refuse(file.name(), " has ", names.size(), " names; it must have ", classes_of(kind), ", one a line.");
  }
  return names;
}

bool is_cifar_name(std::string_view file_name) { return find_known(file_name) != nullptr; }

std::vector<PackedSet> cifar_sets(const std::vector<fs::path>& files) {
  std::map<std::pair<fs::path, Cifar>, CifarFiles> groups;
  for (const fs::path& path : files) {
    if (const KnownFile* known = find_known(path.filename().native())) {
      CifarFiles& group = groups[{path.parent_path(), known->kind}];
      (known->test ? group.test : group.training).push_back(path);
    }
  }
  std::vector<PackedSet> sets;
  sets.reserve(groups.size());
  for (const auto& [key, group] : groups) {
    sets.push_back({.folder = key.first,
                    .example = group.training.empty() ? group.test[0] : group.training[0],
                    .read = [found = group, kind = key.second] { return read_cifar(found, kind); }});
  }
  return sets;
}

}  // namespace train
