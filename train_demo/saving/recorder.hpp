#pragma once

#include "train_demo/saving/metrics.hpp"
#include "train_demo/saving/saved_model.hpp"
#include "train_demo/stopwatch.hpp"

namespace train {

// Writes a run's files. Only the first rank has one.
class Recorder {
 public:
  // For a run that has done `step` steps.
  Recorder(std::filesystem::path folder, Architecture architecture, std::int64_t step);

  void log(const Metrics& metrics) { log_.add(metrics); }
  void draw() const;
  // The checkpoint and the chart, and for the `last` time the model alone too.
  void save(Tensors tensors, Progress progress, bool last);
  bool is_overdue() const;

 private:
  std::filesystem::path folder_;
  Architecture architecture_;
  MetricsLog log_;
  Stopwatch since_save_;
};

}  // namespace train
