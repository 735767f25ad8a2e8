#include "train_demo/data/loader.hpp"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>

#include "train_demo/data/file_index.hpp"
#include "train_demo/data/image_file.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/stop_signals.hpp"

namespace train {
namespace {

// For the pixels of all batches together. There are two even if they take more.
constexpr std::int64_t kPrefetchBytes = 256 << 20;

// Threads that start meanwhile inherit the mask, which leaves these signals to the thread that handles them.
class StopSignalsBlocked {
 public:
  StopSignalsBlocked() {
    sigset_t signals;
    sigemptyset(&signals);
    for (const int signal : kStopSignals) sigaddset(&signals, signal);
    pthread_sigmask(SIG_BLOCK, &signals, &before_);
  }
  StopSignalsBlocked(const StopSignalsBlocked&) = delete;
  StopSignalsBlocked& operator=(const StopSignalsBlocked&) = delete;
  ~StopSignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_ = {};
};

}  // namespace

// Threads take single images in the pass's order and decode them into a ring of batches.
class Loader::Impl {
 public:
  Impl(ImageFiles files, const ImageShape& shape, int threads)
      : files_(std::move(files)), shape_(shape), none_{.shape = shape} {
    const StopSignalsBlocked blocked;
    for (int i = 0; i < std::max(threads, 1); ++i) {
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  ~Impl() {
    for (std::jthread& worker : workers_) worker.request_stop();
  }

  void start(Pass pass) {
    if (pass.batch < 1) fail("A pass needs a batch of one image or more, not ", pass.batch, ".");
    for (const std::int32_t file : pass.order) {
      if (file < 0 || file >= files_.count())
        fail("A pass asks for image ", file, " of ", files_.count(), ".");
    }
    std::unique_lock lock(mutex_);
    taken_ = allowed_ = 0;
    finished_.wait(lock, [&] { return busy_ == 0; });
    pass_ = std::move(pass);
    handed_out_ = 0;
    // Enough that one slow image leaves no thread idle.
    const std::int64_t useful = 4 + 4 * std::ssize(workers_) / pass_.batch;
    const std::int64_t affordable = kPrefetchBytes / pass_.batch / shape_.elements();
    ring_.resize(std::clamp<std::int64_t>(affordable, 2, useful));
    for (std::int64_t batch = 0; batch < std::ssize(ring_); ++batch) allow(batch);
  }

  const Images& next() {
    std::unique_lock lock(mutex_);
    if (handed_out_ * pass_.batch >= std::ssize(pass_.order)) return none_;
    if (handed_out_ > 0) allow(handed_out_ - 1 + std::ssize(ring_));
    const std::int64_t first = handed_out_ * pass_.batch;
    const Batch& batch = ring_[handed_out_++ % ring_.size()];
    finished_.wait(lock, [&] { return batch.unfinished == 0; });
    if (batch.error) std::rethrow_exception(batch.error);
    for (std::int64_t slot = 0; slot < batch.images.count(); ++slot) {
      for (std::int64_t i = 0; i < batch.failures[slot]; ++i) {
        const std::int64_t file = stand_in(pass_.order[first + slot], i);
        Fault& fault = faults_.at(file);
        if (!std::exchange(fault.listed, true))
          unreadable_.push_back({files_.index().path(file), fault.cause});
      }
    }
    return batch.images;
  }

  std::vector<UnreadableImage> take_unreadable() { return std::exchange(unreadable_, {}); }

 private:
  struct Batch {
    Images images;
    std::vector<std::int32_t> failures;  // By slot, how many files in a row could not be read.
    std::int64_t unfinished = 0;
    std::exception_ptr error;
  };

  struct Fault {
    std::string cause;
    bool listed = false;
  };

  // Lets the threads fill the batch of this number, if the pass has one.
  void allow(std::int64_t number) {
    const std::int64_t count =
        std::min<std::int64_t>(pass_.batch, std::ssize(pass_.order) - number * pass_.batch);
    if (count <= 0) return;
    Batch& batch = ring_[number % ring_.size()];
    batch.images.shape = shape_;
    batch.images.pixels.resize(count * shape_.elements());
    batch.images.labels.resize(count);
    batch.failures.assign(count, 0);
    batch.unfinished = count;
    batch.error = nullptr;
    allowed_ += count;
    available_.notify_all();
  }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (available_.wait(lock, stop, [&] { return taken_ < allowed_; }) && !stop.stop_requested()) {
      const std::int64_t place = taken_++;
      Batch& batch = ring_[place / pass_.batch % ring_.size()];
      std::exception_ptr error = batch.error;
      ++busy_;
      lock.unlock();
      try {
        if (!error) fill(batch, place % pass_.batch, pass_.order[place]);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      if (!batch.error) batch.error = error;
      --busy_;
      if (--batch.unfinished == 0 || busy_ == 0) finished_.notify_all();
    }
  }

  // The file to try after `failures` of them. They go through all files, in steps of a random length, as
  // unreadable ones tend to be neighbours.
  std::int64_t stand_in(std::int64_t wanted, std::int64_t failures) const {
    if (failures == 0) return wanted;
    const auto count = static_cast<std::uint64_t>(files_.count());
    std::uint64_t stride = random_bits(pass_.seed, Draw::kStandIn, pass_.epoch, wanted) % count;
    while (std::gcd(stride, count) != 1) ++stride;
    return static_cast<std::int64_t>((wanted + failures * stride) % count);
  }

  // A file that failed once is tried again, as damage may lie outside another crop: what a pass gives must
  // not depend on the passes before it.
  void fill(Batch& batch, std::int64_t slot, std::int64_t wanted) {
    const ImageFiles::Index& index = files_.index();
    std::uint8_t* pixels = &batch.images.pixels[slot * shape_.elements()];
    while (true) {
      const std::int64_t file = stand_in(wanted, batch.failures[slot]);
      try {
        std::optional<std::uint64_t> random;
        if (pass_.augment) random = random_bits(pass_.seed, Draw::kCrop, pass_.epoch, file);
        ImageFile(index.path(file)).render(shape_, random, pixels);
        batch.images.labels[slot] = index.labels[file];
        return;
      } catch (const BadImage& error) {
        if (++batch.failures[slot] == index.count() && pass_.training) {
          refuse("No image in ", in_quotes(index.folder), " can be read; as for ",
                 in_quotes(index.path(file)), ", ", error.what(), ".");
        }
        const std::scoped_lock lock(mutex_);
        faults_.try_emplace(file, Fault{.cause = error.what()});
      }
      if (!pass_.training) break;
    }
    std::fill_n(pixels, shape_.elements(), 0);
    batch.images.labels[slot] = kNoLabel;
  }

  const ImageFiles files_;
  const ImageShape shape_;
  const Images none_;
  std::vector<UnreadableImage> unreadable_;

  std::mutex mutex_;
  std::condition_variable_any available_;
  std::condition_variable finished_;
  Pass pass_;                // Changes only while no thread is busy.
  std::vector<Batch> ring_;  // Likewise. A busy thread owns its slot.
  std::int64_t taken_ = 0;   // Images of the pass.
  std::int64_t allowed_ = 0;
  std::int64_t handed_out_ = 0;  // Batches.
  int busy_ = 0;
  std::map<std::int64_t, Fault> faults_;

  std::vector<std::jthread> workers_;  // Last, so that they are joined first.
};

Loader::Loader(ImageFiles files, const ImageShape& shape, int threads)
    : impl_(std::make_unique<Impl>(std::move(files), shape, threads)) {}

Loader::~Loader() = default;

void Loader::start(Pass pass) { impl_->start(std::move(pass)); }

const Images& Loader::next() { return impl_->next(); }

std::vector<UnreadableImage> Loader::take_unreadable() { return impl_->take_unreadable(); }

Images read_image(const std::filesystem::path& path, const ImageShape& shape) {
  Images image{.shape = shape, .pixels = std::vector<std::uint8_t>(shape.elements()), .labels = {0}};
  try {
    ImageFile(path).render(shape, std::nullopt, image.pixels.data());
  } catch (const BadImage& error) {
    refuse(in_quotes(path), " cannot be used as an image: ", error.what(), ".");
  }
  return image;
}

}  // namespace train
