// This rank's share of a data set, on its way to the device.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "train_demo/console.hpp"
#include "train_demo/data/dataset.hpp"
#include "train_demo/data/loader.hpp"
#include "train_demo/ranks/ranks.hpp"
#include "train_demo/score.hpp"

namespace train {

// Names each image that cannot be read, once.
class SkippedImages {
 public:
  explicit SkippedImages(Console& console) : console_(console) {}

  void take_from(Loader& loader);
  // Of all ranks together, which all have to call it.
  std::int64_t count(Ranks& ranks) const;

 private:
  Console& console_;
  std::set<std::string> paths_;
};

struct BatchOptions {
  int batch = 0;  // On each rank.
  int workers = 1;
  bool augment = false;
  std::uint64_t seed = 0;
};

// The ranks' batches of a step, side by side, are the batch that one rank would take if it were that large.
class TrainingBatches {
 public:
  virtual ~TrainingBatches() = default;

  virtual const Feed& feed() const = 0;
  // Comes before each step, counted from 0. After the first, steps follow each other.
  virtual void prepare(std::int64_t step) = 0;
};

std::unique_ptr<TrainingBatches> make_training_batches(const Device& device, const Dataset& data,
                                                       const BatchOptions& options, const Place& place,
                                                       SkippedImages& skipped);

using LogitsOf = std::function<std::vector<float>(const Images&)>;

// Shares the split's images among the ranks, and gives the score of all. `outputs` is each label's position
// among the logits, or empty for the label itself. A caught stop signal cuts it short.
Score score_split(const Split& split, const ImageShape& shape, const BatchOptions& options, Ranks& ranks,
                  SkippedImages& skipped, const LogitsOf& logits_of,
                  std::span<const std::size_t> outputs = {});

}  // namespace train
