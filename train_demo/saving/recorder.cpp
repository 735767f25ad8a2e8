#include "train_demo/saving/recorder.hpp"

#include "train_demo/saving/chart.hpp"
#include "train_demo/saving/run_folder.hpp"

namespace train {

Recorder::Recorder(std::filesystem::path folder, Architecture architecture, std::int64_t step)
    : folder_(std::move(folder)),
      architecture_(std::move(architecture)),
      log_(folder_ / kMetricsName, step) {}

// The metrics hold all that the chart shows, so failing to write it does not end the run.
void Recorder::draw() const {
  const std::filesystem::path draft = folder_ / (std::string(".") + kChartName);
  std::error_code ignored;
  // --resume refuses a chart that has no checkpoint.
  if (!std::filesystem::exists(folder_ / kCheckpointName, ignored)) return;
  if (std::ofstream(draft) << draw_chart(log_.all()) << std::flush)
    std::filesystem::rename(draft, folder_ / kChartName, ignored);
  std::filesystem::remove(draft, ignored);
}

void Recorder::save(Tensors tensors, Progress progress, bool last) {
  write_saved_model(folder_ / kCheckpointName, architecture_, tensors, progress);
  if (last) {
    remove_momentum(tensors);
    // This is the file that people pass on.
    std::erase_if(progress.flags, [](const auto& flag) { return is_local_path(flag.first); });
    write_saved_model(folder_ / kModelName, architecture_, std::move(tensors), progress);
  }
  draw();
  since_save_ = {};
}

bool Recorder::is_overdue() const {
  constexpr double kSecondsBetweenSaves = 600;
  return since_save_.seconds() >= kSecondsBetweenSaves;
}

}  // namespace train
