#include "twinfuse/tensor_file.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>

#include "io/scratch_folder.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

auto fails_with(ErrorCode code, const std::string& cause) {
  return testing::Throws<Error>(
      AllOf(testing::Property(&Error::code, code), testing::Property(&Error::what, HasSubstr(cause))));
}

HostTensor tensor(const std::vector<double>& values, const Shape& shape, DType dtype = DType::kF32) {
  return HostTensor::from_values(values, shape, dtype);
}

std::string file_bytes(const std::string& header, const std::string& data = "") {
  std::string size;
  for (int shift = 0; shift < 64; shift += 8) size += static_cast<char>(header.size() >> shift);
  return size + header + data;
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "U8") {
  return '"' + name + R"(":{"data_offsets":[)" + offsets + R"(],"dtype":")" + dtype + R"(","shape":[)" +
         shape + "]}";
}

class TensorFiles : public testing::Test {
 protected:
  std::ptrdiff_t file_count() const { return std::distance(fs::directory_iterator(folder / ""), {}); }

  test::ScratchFolder folder;
  std::string path = folder / "t.safetensors";
  TensorFile small{{{"x", tensor({1, 2}, {2})}}};
};

TEST(HostTensors, RoundToTheirType) {
  EXPECT_THAT(tensor({2049, 2051, 0.5}, {3}, DType::kF16).values(), ElementsAre(2048, 2052, 0.5));
  EXPECT_THAT(tensor({257, 259}, {2}, DType::kBF16).values(), ElementsAre(256, 260));
  EXPECT_THAT(tensor({0.1}, {}, DType::kF64).values(), ElementsAre(0.1));
}

TEST(HostTensors, RefuseWrongSizesAndTypes) {
  const ErrorCode code = ErrorCode::kInvalidArgument;
  EXPECT_THAT([] { tensor({1, 2}, {3}); }, fails_with(code, "needs 3 values"));
  EXPECT_THAT([] { tensor({1}, {1}, DType::kI32); }, fails_with(code, "floating"));
  EXPECT_THAT([] { HostTensor{.shape = {4}}.values(); }, fails_with(code, "has 0 bytes"));
}

TEST_F(TensorFiles, ReadsTheFormatsBytes) {
  folder.write("t.safetensors",
               file_bytes("{" + entry("count", "", "4,12", "I64") + R"(,"__metadata__":{"by":"hand"},)" +
                              entry("half", "1,2", "0,4", "F16") + "," + entry("none", "0,3", "4,4") + "}  ",
                          "\x00\x3c\x00\xc1\x07\x01\0\0\0\0\0\0"s));
  const TensorFile file = read_tensor_file(path);
  EXPECT_THAT(file.tensors.at("half").values(), ElementsAre(1, -2.5));
  EXPECT_THAT(file.tensors.at("half").shape, ElementsAre(1, 2));
  EXPECT_THAT(file.tensors.at("count").values(), ElementsAre(263));
  EXPECT_THAT(file.tensors.at("none").shape, ElementsAre(0, 3));
  EXPECT_EQ(file.metadata.at("by"), "hand");
}

TEST_F(TensorFiles, WritesAlignedBytes) {
  write_tensor_file(path, {{{"a", tensor({1}, {1}, DType::kBF16)}, {"b", tensor({-2}, {})}}});
  std::string header = "{" + entry("a", "1", "4,6", "BF16") + "," + entry("b", "", "0,4", "F32") + "}";
  while (header.size() % 8 != 0) header += ' ';
  EXPECT_EQ(folder.read("t.safetensors"), file_bytes(header, "\0\0\0\xc0\x80\x3f"s));
}

TEST_F(TensorFiles, MetadataStaysText) {
  small.metadata = {{"quoted", "\"a\"\n\\"}, {"latin1", "caf\xe9"}};
  write_tensor_file(path, small);
  const TensorFile file = read_tensor_file(path);
  EXPECT_EQ(file.metadata.at("quoted"), "\"a\"\n\\");
  EXPECT_EQ(file.metadata.at("latin1"), "caf\ufffd");
}

TEST_F(TensorFiles, NamesTheFileAndTheCause) {
  const auto one = [](const std::string& entries, std::size_t bytes) {
    return file_bytes("{" + entries + "}", std::string(bytes, '\0'));
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "too few"},
      {"basic n=2 c=4 h=8 w=8\n", "not a safetensors file"},
      {file_bytes("{}      ").substr(0, 12), "cut short"},
      {file_bytes(""), "not valid JSON"},
      {file_bytes("{\"x\":"), "not valid JSON"},
      {file_bytes("{\"\xff\":{}}"), "not valid JSON"},
      {file_bytes("[]"), "not a JSON object"},
      {one("\"x\":3", 0), "'x' is not a JSON object"},
      {one(R"("x":{"shape":)" + std::string(100'000, '['), 0), "limit of 3 levels"},
      {one(R"("x":{})", 0), "no dtype"},
      {one(R"("__metadata__":{"k":1})", 0), "'k' is not a string"},
      {one(entry("x", "1", "0,1", "F8_E4M3"), 1), "the type 'F8_E4M3'"},
      {one(entry("x", "1", "0,1", "BOOL"), 1), "the type 'BOOL'"},
      {one(entry("x", "1", "0,1", "I8"), 1), "the type 'I8'"},
      {one(R"("a\u0000\n":3)", 0), R"('a\x00\x0a' is not a JSON object)"},
      {one('"' + std::string(9999, 'x') + "\":3", 0), "xx...' is not a JSON object"},
      {one(entry("x", "-1", "0,1"), 1), "shape of the tensor 'x'"},
      {one(entry("x", "1", "0,1.5"), 1), "data_offsets of the tensor 'x'"},
      {one(entry("x", "1", "1,0"), 1), "not a beginning and an end"},
      {one(entry("x", "3", "0,2"), 2), "does not match its shape"},
      {one(entry("x", "4294967296,4294967296", "0,0"), 0), "over the limit"},
      {one(entry("x", "2000000000", "0,2000000000"), 4), "cut short"},
      {one(entry("x", "2", "0,2") + "," + entry("y", "2", "1,3"), 3), "'y' overlaps"},
      {one(entry("x", "1", "0,1") + "," + entry("x", "1", "1,2"), 2), "'x' twice"},
      {one(entry("x", "1", "1,2"), 2), "gap"},
      {one(entry("x", "1", "0,1"), 3), "last 2 bytes"},
  };
  const auto read = [&] { read_tensor_file(path); };
  for (const auto& [bytes, cause] : cases) {
    folder.write("t.safetensors", bytes);
    EXPECT_THAT(read, AllOf(fails_with(ErrorCode::kInvalidArgument, cause),
                            fails_with(ErrorCode::kInvalidArgument, path)));
  }
  fs::remove(path);
  EXPECT_THAT(read, fails_with(ErrorCode::kInvalidArgument, "No such file"));
  fs::create_directory(path);
  EXPECT_THAT(read, fails_with(ErrorCode::kInvalidArgument, "not a regular file"));
}

TEST_F(TensorFiles, RefusesAFileCutAnywhere) {
  write_tensor_file(path, small);
  for (auto size = static_cast<std::int64_t>(fs::file_size(path)) - 1; size >= 0; --size) {
    fs::resize_file(path, size);
    EXPECT_THAT([&] { read_tensor_file(path); }, fails_with(ErrorCode::kInvalidArgument, path)) << size;
  }
}

TEST_F(TensorFiles, AFailedWriteLeavesTheOldFileAndNothingElse) {
  write_tensor_file(path, small);
  const TensorFile large{{{"x", tensor(std::vector<double>(4096), {4096})}}};
  rlimit old{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &old), 0);
  const rlimit nearly_full{1024, old.rlim_max};
  const auto old_handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &nearly_full), 0);
  EXPECT_THAT([&] { write_tensor_file(path, large); }, fails_with(ErrorCode::kIo, path));
  setrlimit(RLIMIT_FSIZE, &old);
  std::signal(SIGXFSZ, old_handler);

  small.tensors.at("x").shape = {3};
  EXPECT_THAT([&] { write_tensor_file(path, small); }, fails_with(ErrorCode::kInvalidArgument, "'x'"));
  EXPECT_THAT(read_tensor_file(path).tensors.at("x").values(), ElementsAre(1, 2));
  EXPECT_EQ(file_count(), 1);
}

TEST_F(TensorFiles, RefusesToWriteNamesThatBecomeOneInUtf8) {
  const TensorFile file{{{"\xe8", tensor({1}, {})}, {"\xe9", tensor({2}, {})}}};
  EXPECT_THAT([&] { write_tensor_file(path, file); }, fails_with(ErrorCode::kInvalidArgument, "twice"));
}

TEST_F(TensorFiles, WritesThroughALinkAndKeepsPermissions) {
  folder.write("t.safetensors", "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, folder / "link");
  write_tensor_file(folder / "link", small);
  EXPECT_THAT(read_tensor_file(path).tensors.at("x").values(), ElementsAre(1, 2));
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(TensorFiles, RefusesToWriteWhereNoFileCanBe) {
  EXPECT_THAT([&] { write_tensor_file(folder / "absent/t", small); },
              fails_with(ErrorCode::kIo, "No such file"));
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_THAT([&] { write_tensor_file(path, small); }, fails_with(ErrorCode::kIo, "not a regular file"));
}

}  // namespace
}  // namespace twinfuse
