#include "io/atomic_file.hpp"

#include <gmock/gmock.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <functional>
#include <thread>

#include "io/scratch_folder.hpp"
#include "twinfuse/error.hpp"

namespace {

// Runs in place of fsync, and returns an errno or zero. It is told what is being synced.
std::function<int(const std::filesystem::path&)> on_sync;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's name is reserved.
extern "C" int fsync(int descriptor) {
  if (!on_sync) return static_cast<int>(syscall(SYS_fsync, descriptor));
  errno = on_sync(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor)));
  return errno == 0 ? 0 : -1;
}

namespace twinfuse::io {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using testing::UnorderedElementsAre;

class AtomicFile : public testing::Test {
 protected:
  AtomicFile() { folder.write("file", "old"); }
  ~AtomicFile() override { on_sync = nullptr; }

  void write(const std::string& text, const std::string& name = "file") const {
    write_atomically(folder / name, std::array{std::as_bytes(std::span(text))});
  }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const auto& entry : fs::directory_iterator(folder / "")) all.push_back(entry.path().filename());
    return all;
  }

  test::ScratchFolder folder;
};

TEST_F(AtomicFile, SyncsTheDataBeforeTheRenameAndTheFolderAfterIt) {
  std::vector<std::string> syncs;
  on_sync = [&](const fs::path& synced) {
    const bool is_folder = fs::equivalent(synced, folder / "");
    syncs.push_back((is_folder ? "folder" : folder.read(synced.filename())) + " while " +
                    folder.read("file"));
    return 0;
  };
  write("new");
  EXPECT_THAT(syncs, ElementsAre("new while old", "folder while new"));
}

// File systems that allocate late report it only then.
TEST_F(AtomicFile, ADiskFoundFullAtTheSyncLeavesTheOldFileAlone) {
  on_sync = [](const fs::path& /*synced*/) { return ENOSPC; };
  EXPECT_THAT([&] { write("new"); }, ThrowsMessage<Error>(HasSubstr("No space left")));
  EXPECT_EQ(folder.read("file"), "old");
  EXPECT_THAT(names(), ElementsAre("file"));
}

TEST_F(AtomicFile, AFolderThatFailsToSyncIsAnErrorUnlessItNeverCould) {
  int error = EINVAL;
  on_sync = [&](const fs::path& synced) { return fs::is_directory(synced) ? error : 0; };
  EXPECT_NO_THROW(write("new"));
  error = EIO;
  EXPECT_THAT([&] { write("new"); }, ThrowsMessage<Error>(HasSubstr("Input/output error")));
}

TEST_F(AtomicFile, DraftsOfKilledWritersDoNotPileUp) {
  folder.write("notes.tmp", "");
  const auto write_until_killed = [&] {
    on_sync = [](const fs::path& /*synced*/) { return raise(SIGKILL); };
    write("new");
  };
  for (int kills = 0; kills < 3; ++kills) {
    EXPECT_EXIT(write_until_killed(), testing::KilledBySignal(SIGKILL), "");
    EXPECT_EQ(folder.read("file"), "old");
    EXPECT_THAT(names(), UnorderedElementsAre("file", "notes.tmp", HasSubstr(".twinfuse-")));
  }
  write("new", "other");
  EXPECT_THAT(names(), UnorderedElementsAre("file", "notes.tmp", "other"));
}

TEST_F(AtomicFile, WritersInOneFolderKeepEachOthersDrafts) {
  on_sync = [](const fs::path& /*synced*/) { return 0; };
  const auto keep_writing = [&](char letter) {
    for (int round = 0; round < 500; ++round) {
      ASSERT_NO_THROW(write(std::string(9999, letter)));
      const std::string read = folder.read("file");
      ASSERT_TRUE(read == std::string(9999, read.at(0)));
    }
  };
  std::thread other(keep_writing, 'a');
  keep_writing('b');
  other.join();
  EXPECT_THAT(names(), ElementsAre("file"));
}

TEST_F(AtomicFile, WritesABareNameInTheCurrentFolder) {
  const fs::path before = fs::current_path();
  fs::current_path(folder / "");
  EXPECT_NO_THROW(write_atomically("bare", {}));
  fs::current_path(before);
  EXPECT_THAT(names(), UnorderedElementsAre("file", "bare"));
}

}  // namespace
}  // namespace twinfuse::io
