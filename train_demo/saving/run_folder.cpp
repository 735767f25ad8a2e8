#include "train_demo/saving/run_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {

namespace fs = std::filesystem;

RunFolder::RunFolder(fs::path path, Claim claim) : path_(std::move(path)) {
  std::error_code error;
  created_ = fs::create_directories(path_, error);
  if (!error && access(path_.c_str(), R_OK | W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) refuse(in_quotes(path_), " cannot be the run's folder: ", error.message(), ".");
  descriptor_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  try {
    require_free(claim);
  } catch (...) {
    close(descriptor_);
    throw;
  }
}

RunFolder::~RunFolder() {
  if (created_) rmdir(path_.c_str());
  close(descriptor_);
}

void RunFolder::require_free(Claim claim) const {
  // Some network file systems have no locks, which is no reason to fail.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse("Another run is writing to ", in_quotes(path_), "; stop it, or give another --out.");
  const auto holds = [&](const char* name) { return fs::exists(path_ / name); };
  if (claim == Claim::kNew &&
      (holds(kCheckpointName) || holds(kModelName) || holds(kMetricsName) || holds(kChartName))) {
    refuse(in_quotes(path_),
           " already holds a run. Add --resume to continue it or --overwrite to replace it, ",
           "or give another --out.");
  }
  if (claim != Claim::kResume || holds(kCheckpointName)) return;
  if (holds(kModelName)) {
    refuse(in_quotes(path_), " holds a model but no ", kCheckpointName,
           " to resume from. To train it further, give it to --init, with another --out.");
  }
  // A run that was killed before its first checkpoint leaves at most an empty log.
  if (holds(kChartName) || (holds(kMetricsName) && !fs::is_empty(path_ / kMetricsName))) {
    refuse(in_quotes(path_), " holds a run's metrics but no ", kCheckpointName,
           " to resume from. Use --overwrite to replace them, or give another --out.");
  }
}

void RunFolder::clear_results() const {
  for (const char* name : {kModelName, kMetricsName, kChartName}) fs::remove(path_ / name);
}

fs::path model_file(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  for (const char* name : {kCheckpointName, kModelName}) {
    if (fs::exists(path / name, ignored)) return path / name;
  }
  refuse(in_quotes(path), " holds neither ", kCheckpointName, " nor ", kModelName, ".");
}

}  // namespace train
