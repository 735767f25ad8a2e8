#include "train_demo/batches.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <sstream>

#include "train_demo/classifier.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/stop_signals.hpp"

namespace train {
namespace {

// The whole set is on the device, and the step's own kernel picks and augments its batch.
class ResidentBatches final : public TrainingBatches {
 public:
  ResidentBatches(const Device& device, const Images& images, const Normalization& normalization,
                  const BatchOptions& options, const Place& place)
      : device_(device),
        images_(device, images, normalization),
        order_(device.allocate<std::int32_t>(images.count())),
        feed_(images_.feed()),
        steps_per_epoch_(images.count() / options.batch / place.ranks) {
    feed_.order = data_of<std::int32_t>(order_);
    feed_.augment = options.augment;
    feed_.seed = options.seed;
    feed_.rank = place.rank;
    feed_.ranks = place.ranks;
  }

  const Feed& feed() const override { return feed_; }

  void prepare(std::int64_t step) override {
    if (step / steps_per_epoch_ == epoch_) return;
    epoch_ = step / steps_per_epoch_;
    device_.write(order_.data(), shuffled_order(feed_.count, feed_.seed, epoch_));
  }

 private:
  const Device& device_;
  DeviceImages images_;
  twinfuse::Buffer order_;
  Feed feed_;
  std::int64_t steps_per_epoch_;
  std::int64_t epoch_ = -1;
};

// The device has room for two batches, and steps take them in turn: one is copied while the other trains.
class StreamedBatches final : public TrainingBatches {
 public:
  StreamedBatches(const Device& device, const ImageFiles& files, const Dataset& data,
                  const BatchOptions& options, const Place& place, SkippedImages& skipped)
      : device_(device),
        options_(options),
        place_(place),
        skipped_(skipped),
        count_(files.count()),
        steps_per_epoch_(count_ / options.batch / place.ranks),
        loader_(files, data.shape, options.workers),
        copies_(device.make_queue()),
        images_(device, std::int64_t{2} * options.batch, data.shape, data.normalization),
        feed_(images_.feed()) {
    std::vector<std::int32_t> order(feed_.count);
    std::iota(order.begin(), order.end(), 0);
    order_ = device.upload(order);
    feed_.order = data_of<std::int32_t>(order_);
  }

  const Feed& feed() const override { return feed_; }

  void prepare(std::int64_t step) override {
    if (step / steps_per_epoch_ != epoch_) start_pass(step);
    images_.write(device_.context, loader_.next(), step % 2 * options_.batch, copies_->stream());
    skipped_.take_from(loader_);
    device_.context.synchronize(device_.queue->stream());  // Frees the other half for the next call.
  }

 private:
  void start_pass(std::int64_t first_step) {
    epoch_ = first_step / steps_per_epoch_;
    const std::vector<std::int32_t> order = shuffled_order(count_, options_.seed, epoch_);
    Pass pass{.batch = options_.batch,
              .training = true,
              .augment = options_.augment,
              .seed = options_.seed,
              .epoch = epoch_};
    for (std::int64_t step = first_step % steps_per_epoch_; step < steps_per_epoch_; ++step) {
      const auto own = order.begin() + (step * place_.ranks + place_.rank) * options_.batch;
      pass.order.insert(pass.order.end(), own, own + options_.batch);
    }
    loader_.start(std::move(pass));
  }

  const Device& device_;
  BatchOptions options_;
  Place place_;
  SkippedImages& skipped_;
  std::int64_t count_;
  std::int64_t steps_per_epoch_;
  Loader loader_;
  std::unique_ptr<Queue> copies_;
  DeviceImages images_;
  twinfuse::Buffer order_;
  Feed feed_;
  std::int64_t epoch_ = -1;
};

Images slice(const Images& images, std::int64_t begin, std::int64_t end) {
  const auto pixel = [&](std::int64_t image) {
    return images.pixels.begin() + image * images.shape.elements();
  };
  return {
      images.shape, {pixel(begin), pixel(end)}, {images.labels.begin() + begin, images.labels.begin() + end}};
}

}  // namespace

void SkippedImages::take_from(Loader& loader) {
  for (const UnreadableImage& image : loader.take_unreadable()) {
    const std::string name = in_quotes(image.path);
    if (paths_.insert(name).second) console_.warn(text("Skipping ", name, ": ", image.cause, "."));
  }
}

std::int64_t SkippedImages::count(Ranks& ranks) const {
  std::string own;
  for (const std::string& path : paths_) own += path + '\n';
  std::set<std::string> all;
  for (const std::string& paths : ranks.gather(own)) {
    std::istringstream lines(paths);
    for (std::string path; std::getline(lines, path);) all.insert(path);
  }
  return std::ssize(all);
}

std::unique_ptr<TrainingBatches> make_training_batches(const Device& device, const Dataset& data,
                                                       const BatchOptions& options, const Place& place,
                                                       SkippedImages& skipped) {
  if (const auto* images = std::get_if<Images>(&data.training))
    return std::make_unique<ResidentBatches>(device, *images, data.normalization, options, place);
  return std::make_unique<StreamedBatches>(device, std::get<ImageFiles>(data.training), data, options, place,
                                           skipped);
}

Score score_split(const Split& split, const ImageShape& shape, const BatchOptions& options, Ranks& ranks,
                  SkippedImages& skipped, const LogitsOf& logits_of, std::span<const std::size_t> outputs) {
  Score own;
  const auto add = [&](const Images& batch) {
    const std::vector<float> logits = logits_of(batch);
    const std::size_t classes = logits.size() / batch.labels.size();
    for (std::size_t row = 0; row < batch.labels.size(); ++row) {
      if (batch.labels[row] == kNoLabel) continue;
      const std::size_t label = batch.labels[row];
      own.add(std::span(logits).subspan(row * classes, classes), outputs.empty() ? label : outputs[label]);
    }
    ranks.show_life();
  };

  const Place& place = ranks.place();
  const std::int64_t begin = count_of(split) * place.rank / place.ranks;
  const std::int64_t end = count_of(split) * (place.rank + 1) / place.ranks;
  if (const auto* images = std::get_if<Images>(&split)) {
    for (std::int64_t first = begin; first < end && !stop_was_asked(); first += options.batch)
      add(slice(*images, first, std::min(end, first + options.batch)));
  } else {
    Pass pass{.order = std::vector<std::int32_t>(end - begin), .batch = options.batch};
    std::iota(pass.order.begin(), pass.order.end(), static_cast<std::int32_t>(begin));
    Loader loader(std::get<ImageFiles>(split), shape, options.workers);
    loader.start(std::move(pass));
    for (std::int64_t first = begin; first < end && !stop_was_asked(); first += options.batch) {
      add(loader.next());
      skipped.take_from(loader);
    }
  }
  Score all;
  for (const std::string& bytes : ranks.gather({reinterpret_cast<const char*>(&own), sizeof own})) {
    std::memcpy(&own, bytes.data(), sizeof own);
    all += own;
  }
  return all;
}

}  // namespace train
