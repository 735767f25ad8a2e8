// The plan cache on disk: one small JSON file for each decision, replaced atomically.
// It only saves time. A record that is missing, damaged or out of date is ignored, and so is a failure to
// write.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "twinfuse/report.hpp"

namespace twinfuse::compat {

struct Record {
  std::string backend = {};  // With `plan`, the winner. Both are empty if the op runs as its decomposition.
  std::string plan = {};
  double microseconds = 0;
  std::vector<int> schedule = {};  // For a block's record instead.
  std::vector<CandidateReport> rejected = {};
};

class PlanStore {
 public:
  static constexpr int kFormat = 15;  // Also raised with new kernels, so that they get to compete.

  // See ContextOptions::cache_directory. Records made in another `environment` are not found.
  PlanStore(const std::optional<std::string>& directory, std::string environment);

  std::optional<Record> load(const std::string& key) const;
  // Returns whether it is stored, or there is no cache.
  bool save(const std::string& key, const Record& record) const;
  const std::filesystem::path& directory() const { return directory_; }

 private:
  std::filesystem::path file(const std::string& key) const;

  std::filesystem::path directory_;
  std::string environment_;
};

}  // namespace twinfuse::compat
