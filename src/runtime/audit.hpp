// The part of a checked call that proves that the ops fit together. A region runs a second time, in its plain
// schedule and from copies of the live inputs, and has to give the same results.
#pragma once

#include <list>

#include "runtime/executable.hpp"

namespace twinfuse::layers {

class Executable::Audit {
 public:
  // What a call knows of its tensors. It all outlives the audit.
  struct Live {
    const ForwardArgs* forward = nullptr;  // One of the two.
    const BackwardArgs* backward = nullptr;
    const std::vector<void*>* addresses = nullptr;
    const std::vector<bool>* runs = nullptr;    // For each instruction.
    const std::vector<bool>* needed = nullptr;  // For each tensor.
  };

  // Before the call's first instruction. A lack of memory or of plans skips the audit, and counts as that.
  Audit(const Executable& plan, const AuditedRegion& region, const Live& live);
  Audit(const Audit&) = delete;
  Audit& operator=(const Audit&) = delete;
  // After each instruction, while its tensors are intact. The region's last one brings the verdict.
  void after(std::size_t instruction, const compat::SaveReplay& save);
  bool is_over(std::size_t instruction) const { return !active_ || instruction == last_; }

 private:
  // A live tensor, as one instruction left it.
  struct Tap {
    Held held;
    std::size_t instruction;
    void** copy;
    TensorView dense;  // Without data.
  };

  struct Result {
    std::string name;
    TensorView dense;  // Without data.
    void *live = nullptr, *plain = nullptr, *jittered = nullptr;
    core::Tally tally = {};
    double noise = 0;
    bool is_mean = false;
    double spread = 0;  // For a running mean: at least the norm of the running standard deviations.
    std::optional<Decisions> gate = std::nullopt;  // The live one has passed it, and the plain one has not.
  };

  using Pieces = std::vector<std::pair<void**, std::size_t>>;  // Where an address goes, and how many bytes.

  static std::size_t bytes_of(const TensorView& dense) {
    return element_count(dense.shape) * size_of(dense.dtype);
  }
  static TensorView placed_at(TensorView dense, void* data) {
    dense.data = data;
    return dense;
  }

  bool in_region(std::size_t instruction) const;
  // Among the instructions of the members `first` to `end`. Nothing if that one does not run.
  std::optional<std::size_t> last_writer(TensorId tensor, std::size_t first, std::size_t end) const;
  bool is_intact(TensorId tensor) const;
  void attempt(const std::function<void()>& action);
  void skip();
  bool is_unrepeatable(const compat::Instruction& instruction, const BufferView& saved) const;
  std::vector<double> per_channel(const core::Op& op, const void* data) const;
  void prepare();
  void take_input(const core::Terminal& terminal, core::NodeId origin);
  void take_output_gradient(const core::Terminal& terminal, core::NodeId origin);
  bool take_callers(const std::string& name, const Held& held, const TensorView& dense);
  void find_plain();
  void copy_parameters();
  Result* add_result(const std::string& name, const TensorView& dense, const Held& held);
  void allocate(const Pieces& pieces);
  void take_taps(std::size_t instruction);

  // In audit_verdict.cpp.
  Pieces places_for(void* Result::*version);
  void make_room_for_plain_runs();
  void make_room_for_jittered_runs();
  TensorView jittered_gradient(const std::string& name, std::uint64_t run);
  void run_plain(std::optional<std::uint64_t> jitter);
  double limit(const Result& result) const;
  const Result* judge();
  Mismatch describe(const Result& result) const;

  const Executable& plan_;
  const AuditedRegion& region_;
  Live live_;
  const Pass& pass_;
  core::Device& device_;
  Stream stream_;
  compat::Comparator comparator_;
  bool active_ = true;
  std::optional<std::size_t> first_, last_;  // Of the region's instructions that run.

  std::shared_ptr<const Executable> plain_;
  std::vector<void*> parameters_;
  core::Part part_;
  // The plain runs' activations but for the results, by name. Those in `zeros_` and `unused_` get their
  // memory last.
  std::map<std::string, TensorView> given_;
  std::vector<std::string> zeros_, unused_;
  std::map<std::string, TensorView> jittered_gradients_;  // Of the outputs.
  bool takes_views_ = false;                              // Of the caller's.
  std::vector<std::optional<Decisions>> decisions_;
  std::list<Result> results_;
  std::vector<Tap> taps_;
  BufferView saved_, workspace_;  // Of the plain runs.
  std::list<compat::Scratch> memory_;
};

}  // namespace twinfuse::layers
