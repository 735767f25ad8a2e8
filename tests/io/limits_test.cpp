// Each limit of docs/limits.md on tensor files: at it, and one past it.
#include <gmock/gmock.h>

#include "io/header.hpp"
#include "io/scratch_folder.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::io {
namespace {

auto refused(const std::string& cause) {
  return testing::Throws<Error>(testing::AllOf(testing::Property(&Error::code, ErrorCode::kInvalidArgument),
                                               testing::Property(&Error::what, testing::HasSubstr(cause))));
}

// "0":value,"1":value,...
std::string numbered(int count, const std::string& value) {
  std::string out;
  for (int i = 0; i < count; ++i) out.append(i == 0 ? "\"" : ",\"").append(std::to_string(i) + "\":" + value);
  return out;
}

// Tensors of bytes, without their data.
Header byte_tensors(const std::vector<std::int64_t>& lengths) {
  Header header;
  std::uint64_t filled = 0;
  for (const std::int64_t length : lengths) {
    header.entries.push_back(
        {std::to_string(header.entries.size()), DType::kU8, {length}, filled, filled + length});
    filled += length;
  }
  return header;
}

class TensorFileLimits : public testing::Test {
 protected:
  // An empty header that claims `header_bytes`, and then a hole up to `file_bytes`.
  void read_sparse(std::uint64_t header_bytes, std::uint64_t file_bytes) const {
    folder.write("t", std::string(reinterpret_cast<const char*>(&header_bytes), 8) + "{}");
    std::filesystem::resize_file(path, file_bytes);
    read_tensor_file(path);
  }

  test::ScratchFolder folder;
  std::string path = folder / "t";
};

TEST_F(TensorFileLimits, FileBytes) {
  constexpr std::uint64_t kLimit = 68'719'476'736;
  EXPECT_THAT([&] { read_sparse(2, kLimit); }, refused("belong to no tensor"));
  EXPECT_THAT([&] { read_sparse(2, kLimit + 1); },
              refused("68719476737 bytes, over the limit of 68719476736"));
  EXPECT_NO_THROW(header_text(byte_tensors(std::vector<std::int64_t>(63, 1 << 30))));
  EXPECT_THAT([] { header_text(byte_tensors(std::vector<std::int64_t>(64, 1 << 30))); },
              refused("over the limit of 68719476736"));
}

TEST_F(TensorFileLimits, HeaderBytes) {
  constexpr std::uint64_t kLimit = 16'777'216;
  TensorFile file;
  file.metadata["k"].resize(kLimit - std::string_view(R"({"__metadata__":{"k":""}})").size(), 'v');
  write_tensor_file(path, file);
  EXPECT_EQ(std::filesystem::file_size(path), 8 + kLimit);
  EXPECT_TRUE(read_tensor_file(path).metadata == file.metadata);
  file.metadata["k"] += 'v';
  EXPECT_THAT([&] { write_tensor_file(path, file); }, refused("over the limit of 16777216"));
  EXPECT_THAT([&] { read_sparse(kLimit + 1, 2 * kLimit); },
              refused("16777217 bytes is over the limit of 16777216"));
}

TEST_F(TensorFileLimits, Elements) {
  EXPECT_NO_THROW(header_text(byte_tensors({2'147'483'647})));
  EXPECT_THAT([] { header_text(byte_tensors({2'147'483'648})); }, refused("limit of 2^31 - 1 elements"));
}

TEST_F(TensorFileLimits, Rank) {
  TensorFile file{{{"x", {DType::kU8, Shape(64, 1), {std::byte{7}}}}}};
  write_tensor_file(path, file);
  EXPECT_EQ(read_tensor_file(path).tensors.at("x").shape, Shape(64, 1));
  file.tensors.at("x").shape.push_back(1);
  EXPECT_THAT([&] { write_tensor_file(path, file); }, refused("limit of 64 values"));
}

TEST_F(TensorFileLimits, Tensors) {
  const auto parse = [](int count) {
    return parse_header("{" + numbered(count, R"({"dtype":"U8","shape":[0],"data_offsets":[0,0]})") + "}", 0);
  };
  EXPECT_EQ(parse(65'536).entries.size(), 65'536U);
  EXPECT_THAT([&] { parse(65'537); }, refused("limit of 65536 tensors"));
}

TEST_F(TensorFileLimits, MetadataEntries) {
  const auto parse = [](int count) {
    return parse_header(R"({"__metadata__":{)" + numbered(count, R"("")") + "}}", 0);
  };
  EXPECT_EQ(parse(65'536).metadata.size(), 65'536U);
  EXPECT_THAT([&] { parse(65'537); }, refused("limit of 65536 metadata entries"));
}

TEST_F(TensorFileLimits, FieldsAndDepth) {
  const auto parse = [](const std::string& more) {
    return parse_header(R"({"x":{"dtype":"U8","shape":[0],"data_offsets":[0,0],)" + more + "}}", 0);
  };
  EXPECT_NO_THROW(parse(numbered(61, "[1]")));
  EXPECT_THAT([&] { parse(numbered(62, "[1]")); }, refused("limit of 64 fields"));
  EXPECT_THAT([&] { parse(numbered(1, "[[1]]")); }, refused("limit of 3 levels"));
}

}  // namespace
}  // namespace twinfuse::io
