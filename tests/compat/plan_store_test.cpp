// Which files of the plan cache are read, and which ignored.
#include "compat/select/plan_store.hpp"

#include <gmock/gmock.h>

#include "io/scratch_folder.hpp"

namespace twinfuse::compat {
namespace {

class PlanFile : public testing::Test {
 protected:
  PlanFile() {
    store.save(
        "key",
        {.microseconds = 11.5, .schedule = {22}, .rejected = {{"", "", "", Verdict::kWrong, "", 33.5}}});
    for (const auto& entry : std::filesystem::recursive_directory_iterator(store.directory())) {
      name = entry.path().lexically_relative(folder / "");
    }
    saved = folder.read(name);
  }

  bool is_read(const std::string& text) const {
    folder.write(name, text);
    return store.load("key").has_value();
  }
  bool is_read_with(const std::string& from, const std::string& to) const {
    return is_read(std::string(saved).replace(saved.find(from), from.size(), to));
  }

  test::ScratchFolder folder;
  PlanStore store{folder / "cache", "device"};
  std::string name, saved;
};

TEST_F(PlanFile, IsIgnoredPastOneMebibyte) {
  saved.resize(1'048'576, ' ');
  EXPECT_TRUE(is_read(saved));
  EXPECT_FALSE(is_read(saved + " "));
}

TEST_F(PlanFile, IsIgnoredWithANumberOutOfItsRange) {
  EXPECT_TRUE(is_read_with("22", "2147483647"));
  EXPECT_TRUE(is_read_with(",3,", ",4,"));
  EXPECT_FALSE(is_read_with(",3,", ",5,"));
  for (const std::string wrong : {"1e300", "4294967297", "18446744073709551615", "0.5", "-1", "true"}) {
    EXPECT_FALSE(is_read_with("22", wrong)) << wrong;
    EXPECT_FALSE(is_read_with(",3,", "," + wrong + ",")) << wrong;
  }
  for (const char* time : {"11.5", "33.5"}) {
    EXPECT_TRUE(is_read_with(time, "7"));
    for (const char* wrong : {"-1", "1e999", "null"}) EXPECT_FALSE(is_read_with(time, wrong)) << wrong;
  }
}

TEST_F(PlanFile, IsIgnoredWithAListOfAnotherForm) {
  EXPECT_FALSE(is_read_with("[22]", "22"));
  EXPECT_FALSE(is_read_with(",33.5", ""));
  EXPECT_FALSE(is_read_with("33.5", "33.5,0"));
  EXPECT_FALSE(is_read_with("22", std::string(400'000, '[') + std::string(400'000, ']')));
}

}  // namespace
}  // namespace twinfuse::compat
