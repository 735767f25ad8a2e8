#include "io/atomic_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "core/text.hpp"

namespace twinfuse::io {
namespace {

namespace fs = std::filesystem;

void require_success(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

// Removes itself unless it was moved into place.
class TemporaryFile {
 public:
  explicit TemporaryFile(const fs::path& folder)
      : path_(folder / core::text(".twinfuse-", getpid(), "-", std::random_device()(), ".tmp")),
        descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    require_success(descriptor_ >= 0);
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() {
    close(descriptor_);
    if (!path_.empty()) unlink(path_.c_str());
  }

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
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
    require_success(fsync(descriptor_) == 0);
    fs::rename(path_, target);
    path_.clear();
  }

 private:
  fs::path path_;
  int descriptor_;
};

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
    TemporaryFile file(target.parent_path());
    if (fs::exists(old)) file.try_permissions(old.permissions());
    for (const std::span<const std::byte> piece : pieces) file.append(piece);
    file.move_to(target);
  } catch (const std::system_error& error) {
    fail(error.code().message());
  }
}

}  // namespace twinfuse::io
