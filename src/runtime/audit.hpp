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
    TensorId tensor;
    std::size_t instruction;
    void** copy;
    std::size_t bytes;
  };

  struct Result {
    std::string name;
    TensorView dense;  // Without data.
    void *live = nullptr, *plain = nullptr, *jittered = nullptr;
    core::Tally tally = {};
    double noise = 0;
  };

  using Pieces = std::vector<std::pair<void**, std::size_t>>;  // Where an address goes, and how many bytes.

  bool in_region(std::size_t instruction) const;
  std::optional<std::size_t> last_writer(TensorId tensor, std::size_t from_member) const;
  void attempt(const std::function<void()>& action);
  void skip();
  bool is_unrepeatable(const compat::Instruction& instruction, const BufferView& saved) const;
  void prepare();
  void prepare_backward();
  void find_plain();
  void copy_parameters();
  void add_result(const std::string& name, const TensorView& dense, TensorId tensor, std::size_t from_member);
  void allocate(const Pieces& pieces);
  void take_taps(std::size_t instruction);
  Pieces places_for(void* Result::*version);
  void make_room_for_plain_runs();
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
  void *x_ = nullptr, *dy_ = nullptr;  // Null where the caller has them.
  std::vector<std::optional<Decisions>> decisions_;
  std::optional<Decisions> dx_gate_;
  std::list<Result> results_;
  std::vector<Tap> taps_;
  BufferView saved_, workspace_;      // Of the plain runs.
  void *y_ = nullptr, *z_ = nullptr;  // For their forward pass, where the live call is a backward one.
  std::list<compat::Scratch> memory_;
};

}  // namespace twinfuse::layers
