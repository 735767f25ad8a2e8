// The small conv + bias cases where NVRTC cannot be used. A process looks for NVRTC once, so each test runs
// itself again in a child whose library path starts with a stub of that name.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "io/scratch_folder.hpp"
#include "situations/situation.hpp"

namespace twinfuse::test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

constexpr const char* kChildMark = "TWINFUSE_TEST_NVRTC_IS_A_STUB";
constexpr const char* kBias = "bias n=1 c=8 h=8 w=8 dtype=f16";

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& each : strings) pointers.push_back(each.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Without GoogleTest's variables, which could shard the child's one test away.
std::vector<std::string> child_environment(const std::string& library_folder) {
  const char* path = std::getenv("LD_LIBRARY_PATH");
  std::vector<std::string> variables{
      std::string(kChildMark) + "=1",
      "LD_LIBRARY_PATH=" + library_folder + (path != nullptr && *path != 0 ? std::string(":") + path : "")};
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view variable = *each;
    if (!variable.starts_with("GTEST_") && !variable.starts_with("LD_LIBRARY_PATH="))
      variables.emplace_back(variable);
  }
  return variables;
}

void expect_current_test_to_pass_in_a_child() {
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
  const ScratchFolder folder;
  // cuDNN knows the library by both names.
  for (const char* name : {TWINFUSE_NVRTC_SONAME, "libnvrtc.so"})
    std::filesystem::copy_file(program.parent_path() / TWINFUSE_NVRTC_STUB, folder / name);

  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  std::vector<std::string> arguments{
      program, std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name()};
  std::vector<std::string> variables = child_environment(folder / "");
  const std::string log = folder / "output";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, pointers_to(arguments).data(),
                                pointers_to(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  ASSERT_EQ(error, 0) << "Cannot start " << program;

  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  const std::string output = folder.read("output");
  // A child that skipped the test, or found none, also exits with 0.
  EXPECT_TRUE(status == 0 && output.find("[  PASSED  ] 1 test.") != std::string::npos)
      << "The child ended with wait status " << status << " after:\n"
      << output;
}

bool in_child() { return std::getenv(kChildMark) != nullptr; }

class WithoutNvrtc : public OnBackend {};

TEST_P(WithoutNvrtc, TheValuesAreRight) {
  if (!in_child()) return expect_current_test_to_pass_in_a_child();
  for (const char* spec : {"convbias n=1 c=8 h=8 w=8 k=8 r=3 pad=1 dtype=f16",
                           "convbias n=1 c=8 h=8 w=8 k=8 r=3 pad=1 dtype=f32",
                           "convbias n=1 c=3 h=8 w=8 k=3 r=3 pad=1 dtype=f16", kBias}) {
    expect_right(GetParam(), spec);
  }
}

TWINFUSE_ON_EVERY_BACKEND(WithoutNvrtc);

class ReportWithoutNvrtc : public OnBackend {};

TEST_P(ReportWithoutNvrtc, TheRefusalAndOneWarningSayWhatIsMissing) {
  if (!in_child()) return expect_current_test_to_pass_in_a_child();
  int warnings = 0;
  const auto log = [&](LogLevel level, const std::string& message) {
    if (level == LogLevel::kWarning && message.find("NVRTC") != std::string::npos) ++warnings;
  };
  // With tuning, auto asks every backend. The graph API has no precompiled engine for a bias add alone.
  const Context tuned({.backend = GetParam(), .cache_directory = "", .log = log});
  for (const char* spec : {kBias, "bias n=1 c=8 h=8 w=8 dtype=f32"}) {
    const PlanReport report = explain(tuned, spec);
    EXPECT_THAT(refusals(find_op(report, false, "bias"), "graph"), Contains(HasSubstr("NVRTC"))) << report;
  }
  EXPECT_EQ(warnings, 1);
}

INSTANTIATE_TEST_SUITE_P(Gpu, ReportWithoutNvrtc,
                         ::testing::Values(BackendChoice::kGraph, BackendChoice::kAuto), backend_name);

}  // namespace
}  // namespace twinfuse::test
