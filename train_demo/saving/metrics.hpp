#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <vector>

namespace train {

struct Metrics {
  std::int64_t step = 0;
  double epoch = 0;  // Passes over the data so far.
  double loss = 0;   // The mean since the last line.
  double learning_rate = 0;
  double loss_scale = 1;
  double images_per_second = 0;
  std::optional<double> test_accuracy = std::nullopt, test_top5_accuracy = std::nullopt,
                        test_loss = std::nullopt;
  std::optional<double> distance = std::nullopt;  // Between the backends, as a share of the tolerance.
};

// A file of JSON lines.
class MetricsLog {
 public:
  // Keeps the lines up to `step`. The later ones tell of steps that the run is about to repeat.
  MetricsLog(const std::filesystem::path& path, std::int64_t step);

  void add(const Metrics& metrics);
  const std::vector<Metrics>& all() const { return all_; }

 private:
  std::filesystem::path path_;
  std::ofstream file_;
  std::vector<Metrics> all_;
};

}  // namespace train
