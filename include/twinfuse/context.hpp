#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "twinfuse/plan.hpp"

#pragma GCC visibility push(default)
namespace twinfuse {

std::string_view version();

enum class BackendChoice {
  kAuto,       // The fastest right plan of any GPU backend; the CPU if there is no GPU.
  kLegacy,     // cudnnFusedOps and the classic calls; our own kernels only for what they cannot do.
  kGraph,      // The graph API, likewise.
  kReference,  // The CPU.
};

std::string_view to_string(BackendChoice backend);
BackendChoice parse_backend(std::string_view text);

enum class OnMismatch {
  kThrow,  // An Error with ErrorCode::kMismatch.
  kLog,
  kBan,  // Logs, goes on with the right result, and never plans the wrong candidate again.
};

enum class LogLevel { kInfo, kWarning };
using LogHook = std::function<void(LogLevel, const std::string&)>;

// Makes results wrong on purpose, to show that the check notices.
struct PlantedFault {
  enum class Kind {
    kNone,
    kBorderRow,            // Zeroes the last row of the first image in a convolution's output.
    kBiasedVariance,       // Updates the running variance with the biased estimate.
    kUnroundedStatistics,  // Moves a batch's mean as if it were taken before the values were rounded.
    kWrongWiring,  // Hands a batch norm its weight as its bias, and its bias as its weight. Each op stays
                   // right.
  };
  Kind kind = Kind::kNone;
  std::string layer = {};  // At or below this path, such as "layer2.0.conv1". Empty means everywhere.
};

// Memory where the context computes, for its buffers and for scratch while it tunes and checks. twinfuse
// waits for the whole device before it uses or releases such memory, so a pool that is ordered by stream is
// safe, and no other thread may capture a CUDA graph meanwhile. Any thread may call these functions, for as
// long as the context or any of its plans or buffers lives.
struct Allocator {
  std::function<void*(std::size_t bytes)> allocate =
      {};                                   // Aligned to 256 bytes, or null if there is no room.
  std::function<void(void*)> release = {};  // Must not throw.
};

struct ContextOptions {
  BackendChoice backend = BackendChoice::kAuto;
  int device = -1;   // A CUDA device index; -1 is the current one.
  bool tune = true;  // False takes the first admitted plan in a fixed order.
  bool tf32 = true;
  bool deterministic = false;    // Bit-identical results on one GPU model and set of library versions.
  std::int64_t check_every = 0;  // See Context::check_due. Zero is never.
  OnMismatch on_mismatch = OnMismatch::kThrow;
  // If not empty, the first mismatch in each layer saves that layer and its inputs here, for `twinfuse
  // check`. Plans then keep each layer's input and output gradient a little longer, which can take more
  // memory.
  std::string replay_directory = {};
  // Unset means $TWINFUSE_CACHE_DIR, else twinfuse/ in the user's cache folder. Empty keeps nothing on disk.
  std::optional<std::string> cache_directory = std::nullopt;
  LogHook log = {};
  PlantedFault fault = {};
  Allocator allocator = {};  // Both functions or neither.
};

// Owns memory where a context computes. Copies share it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<void> memory, std::size_t bytes) : memory_(std::move(memory)), bytes_(bytes) {}
  void* data() const { return memory_.get(); }
  std::size_t bytes() const { return bytes_; }
  operator BufferView() const { return {data(), bytes_}; }

 private:
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

// Of the memory that a context allocated: buffers, and scratch for tuning and checks.
struct MemoryUse {
  std::size_t bytes = 0;
  std::size_t peak_bytes = 0;
};

// A device, its backends and their cached plans. Copies share them, and any thread may use them.
class Context {
 public:
  struct Impl;
  explicit Context(const ContextOptions& options = {});
  explicit Context(std::shared_ptr<Impl> impl);

  // Chooses, admits and times what the layer needs. Allocates and synchronizes.
  Plan plan(const Layer& layer, const InputShape& input, const PlanOptions& options = {}) const;

  // What was asked for, except that kAuto becomes kReference where there is no GPU.
  BackendChoice backend() const;
  bool on_gpu() const;
  // The GPU and library versions, or the CPU and why it is used.
  std::string device_description() const;

  // Whether the calls of this step, counted from 0, should set `check`, and so run outside a CUDA graph.
  bool check_due(std::int64_t step) const;
  CheckSummary check_summary() const;
  // The largest share of its tolerance that a comparison has used since the last call, if any was made.
  std::optional<double> take_check_distance() const;

  // For callers without an allocator of their own. The memory is zeroed.
  Buffer allocate(std::size_t bytes) const;
  // In any direction between host and device, after the stream's work. It is complete on return.
  void copy(void* to, const void* from, std::size_t bytes, Stream stream = nullptr) const;
  void synchronize(Stream stream = nullptr) const;
  MemoryUse memory_use() const;
  void reset_peak_memory() const;

  const Impl& impl() const { return *impl_; }  // For the library's own use.

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace twinfuse
#pragma GCC visibility pop
