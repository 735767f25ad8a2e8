#include "shim/log.hpp"

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace twinfuse::shim {

void Log::say(const std::string& message) noexcept {
  constexpr std::size_t kRemembered = 1024;
  try {
    const std::lock_guard lock(mutex_);
    if (said_.size() == kRemembered) said_.clear();
    if (said_.insert(message).second) sink_("twinfuse: " + message + "\n");
  } catch (const std::exception&) {
    std::fputs("twinfuse: A message was lost for lack of memory.\n", stderr);
  }
}

Log::Sink file_sink(const std::string& path) {
  // It stays open, since the last messages come while the process exits.
  std::FILE* file = path.empty() ? stderr : std::fopen(path.c_str(), "ae");
  if (file == nullptr) {
    std::fprintf(stderr,
                 "twinfuse: TWINFUSE_LOG is '%s', which cannot be opened: %s. Messages go to stderr.\n",
                 path.c_str(), std::strerror(errno));
    file = stderr;
  }
  return [file](const std::string& line) {
    std::fputs(line.c_str(), file);
    std::fflush(file);
  };
}

}  // namespace twinfuse::shim
