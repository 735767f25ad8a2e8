#pragma once

#include <filesystem>

namespace train {

inline constexpr const char* kCheckpointName = "checkpoint.safetensors";
inline constexpr const char* kModelName = "model.safetensors";
inline constexpr const char* kMetricsName = "metrics.jsonl";
inline constexpr const char* kChartName = "metrics.svg";

// Makes the folder of a run, and keeps other runs out of it for as long as this object lives.
// If it made the folder and that stays empty, it removes it again.
class RunFolder {
 public:
  enum class Claim { kNew, kResume, kOverwrite };

  // Refuses a claim that would lose an earlier run unasked.
  RunFolder(std::filesystem::path path, Claim claim);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  // Removes an earlier run's files, but for the checkpoint, which the new run has replaced by then.
  void clear_results() const;

 private:
  void require_free(Claim claim) const;

  std::filesystem::path path_;
  bool created_ = false;
  int descriptor_ = -1;
};

// The latest weights of a run's folder. Any other path is itself the file.
std::filesystem::path model_file(const std::filesystem::path& path);

}  // namespace train
