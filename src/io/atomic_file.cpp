#include "io/atomic_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <random>
#include <system_error>

#include "base/text.hpp"

namespace twinfuse::io {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftPrefix = ".twinfuse-", kDraftSuffix = ".tmp";

void require_success(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

// The new file under a temporary name. It is locked for as long as its writer lives, and removes itself
// unless it was moved into place.
class Draft {
 public:
  explicit Draft(const fs::path& folder) {
    // Another writer can take the file for abandoned in the moment before it is locked.
    do {
      path_ = folder / core::text(kDraftPrefix, getpid(), "-", std::random_device()(), kDraftSuffix);
      require_success(file_.emplace(path_, O_WRONLY | O_CREAT | O_EXCL).is_open());
      while (flock(file_->number(), LOCK_EX) != 0 && errno == EINTR) continue;
    } while (!fs::exists(path_));
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!path_.empty()) unlink(path_.c_str());
  }

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(file_->number(), bytes.data(), bytes.size());
      require_success(written >= 0 || errno == EINTR);
      if (written > 0) bytes = bytes.subspan(written);
    }
  }

  // Some file systems have no permissions, which is no reason to fail.
  void try_permissions(fs::perms permissions) const {
    std::error_code ignored;
    fs::permissions(path_, permissions, ignored);
  }

  void move_to(const fs::path& target) {
    require_success(fsync(file_->number()) == 0);
    fs::rename(path_, target);
    path_.clear();
  }

 private:
  fs::path path_;
  std::optional<Descriptor> file_;
};

// A file system without locks keeps them all, as a live writer's draft would look the same.
void remove_abandoned_drafts(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(kDraftPrefix) || !name.ends_with(kDraftSuffix)) continue;
    const Descriptor draft(entry->path(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    if (draft.is_open() && flock(draft.number(), LOCK_SH | LOCK_NB) == 0) unlink(entry->path().c_str());
  }
}

// Makes a rename outlast a power cut, unless the folder is write-only or its file system cannot sync one.
void sync_folder(const fs::path& path) {
  const Descriptor folder(path, O_RDONLY | O_DIRECTORY);
  require_success((folder.is_open() && fsync(folder.number()) == 0) || errno == EACCES || errno == EINVAL);
}

}  // namespace

void write_atomically(const fs::path& path, std::span<const std::span<const std::byte>> pieces) {
  const auto fail = [&](const std::string& cause) {
    core::fail(ErrorCode::kIo, "Cannot write '", path.string(), "': ", cause, ".");
  };
  try {
    const fs::file_status old = fs::status(path);
    // The rename would replace a device or a pipe with a plain file.
    if (fs::exists(old) && !fs::is_regular_file(old)) fail("it is not a regular file");
    const fs::path target = fs::exists(old) ? fs::canonical(path) : path;
    const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
    remove_abandoned_drafts(folder);
    Draft draft(folder);
    if (fs::exists(old)) draft.try_permissions(old.permissions());
    for (const std::span<const std::byte> piece : pieces) draft.append(piece);
    draft.move_to(target);
    sync_folder(folder);
  } catch (const std::system_error& error) {
    fail(error.code().message());
  }
}

}  // namespace twinfuse::io
