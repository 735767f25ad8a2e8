// A planned layer with its memory laid out: what a public Plan runs.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "network/partition.hpp"
#include "network/terminals.hpp"
#include "passes/planner.hpp"
#include "runtime/boundary.hpp"
#include "runtime/memory_map.hpp"
#include "twinfuse/profile.hpp"

namespace twinfuse::layers {

// What one max pool, or one activation with a kink, decided in one run, as a mask in Gate::kBits or as an
// argmax.
struct Decisions {
  Buffer taken;
  Buffer
      reversed;  // The same, but for those that are so close that a kernel may have taken them the other way.
};

class Executable {
 public:
  // What a call has just queued: an instruction, or a conversion of one of the caller's tensors beside it.
  struct Part {
    std::size_t instruction;
    const Slot* converted = nullptr;
    DType dtype = DType::kF32;     // The caller's, in a conversion.
    const core::Op* op = nullptr;  // These two unless it is a conversion.
    const core::Args* args = nullptr;
  };
  using Tracer = std::function<void(const Part&)>;

  // See Settings::plain.
  Executable(std::shared_ptr<compat::Engine> engine, const Layer& layer, const InputShape& input,
             const PlanOptions& options, bool plain = false);

  const Shape& input_shape() const { return input_shape_; }
  const Shape& output_shape() const { return output_shape_; }
  const std::vector<TensorInfo>& more_inputs() const { return more_inputs_; }
  const std::vector<TensorInfo>& more_outputs() const { return more_outputs_; }
  const std::vector<core::Terminal>& terminals() const { return terminals_; }
  // Of the terminal with that name or gradient name, without data.
  TensorView dense_view(const std::string& name) const;
  DType dtype() const { return settings_.dtype; }
  const std::vector<ParameterInfo>& parameters() const { return parameters_; }
  std::size_t saved_bytes() const { return lasting_.saved_bytes; }
  std::size_t workspace_bytes(Layouts layouts) const {
    return layouts == Layouts::kAny ? lasting_.any_bytes : lasting_.dense_bytes;
  }
  std::size_t single_backward_saving() const { return lasting_.dense_bytes - frugal_.dense_bytes; }
  const PlanReport& report() const { return planned_.report; }
  bool outdated() const;
  // What the batch norms of the members `first` to `end` may add to the bias on a constant channel, as a
  // share of mean * scale. Zero for our own forms.
  double residue(std::size_t first = 0, std::size_t end = SIZE_MAX) const;

  void forward(const ForwardArgs& args, const Tracer* tracer = nullptr) const {
    forward(args, all_reduce_, tracer);
  }
  void backward(const BackwardArgs& args, const Tracer* tracer = nullptr) const {
    backward(args, all_reduce_, tracer);
  }
  Profile profile(ForwardArgs forward_args, std::optional<BackwardArgs> backward_args) const;

  // decisions.cpp. Both come between a forward pass and its backward pass.
  const std::vector<Decider>& deciders() const { return planned_.lowered.deciders; }
  // Nothing if backward has no use for them.
  std::optional<Decisions> decisions(std::size_t decider, const BackwardArgs& args) const;
  // Makes a plain run's backward pass follow these instead of its own.
  void impose(std::size_t decider, const Buffer& decisions, const BufferView& saved, Stream stream) const;

 private:
  enum class Role { kInput, kOutput, kParameter, kGradient };

  // One of the caller's tensors in one pass.
  struct External {
    Slot slot;
    Role role;
    std::size_t index;  // Among the parameters or gradients, or among the terminals.
    TensorId tensor;
    bool is_gradient = false;   // Of a terminal.
    int first = -1, last = -1;  // The instructions that use it.
    bool read = false, written = false;
    // No instruction reads it but to update it, or writes it along with something else.
    bool skippable = true;
  };

  struct Pass {
    std::size_t begin = 0, end = 0;
    std::vector<External> externals;
    // For each instruction, the externals that it is the first to read, and those written that it is the last
    // to use.
    std::vector<std::vector<std::size_t>> entering, leaving;
  };

  // Where a call's tensors lie. Those that forward saves have the same places in every layout of a plan.
  struct Layout {
    std::vector<std::pair<TensorId, Place>> internals;
    // For each of a pass's externals: its dense copy, if the caller's view needs one.
    std::vector<Place> forward_staging, backward_staging;
    std::size_t saved_bytes = 0, dense_bytes = 0, any_bytes = 0;
  };

  // Members with a batch norm that a checked call compares, as one, with their plain schedule.
  struct AuditedRegion {
    std::size_t first = 0, end = 0;                   // Members.
    mutable std::shared_ptr<const Executable> plain;  // Made when it is first needed, under auditing_.
  };

  class Call;
  class Audit;

  // A call with a tracer stays on one stream.
  void forward(const ForwardArgs& args, const AllReduce& all_reduce, const Tracer* tracer) const;
  void backward(const BackwardArgs& args, const AllReduce& all_reduce, const Tracer* tracer) const;
  TensorView dense_view(core::NodeId value) const { return {nullptr, settings_.dtype, parts_.shape(value)}; }
  // The caller's tensor, in whichever of the two calls is not null.
  const TensorView& view_of(const External& external, const ForwardArgs* forward,
                            const BackwardArgs* backward) const;
  void guard_raw_sums();
  void find_regions();
  void list_reads_and_writes();
  void keep_for_replays();
  // Null unless the backward pass reads the tensor, and it is not the caller's.
  void* saved_address(TensorId tensor, const BufferView& saved) const;
  void describe_passes();
  void choose_joins(bool overlap);
  // layout.cpp. The workspace has at least `least_bytes`.
  Layout lay_out_memory(bool single_backward, std::size_t least_bytes = 0) const;
  // Of the layer that an instruction belongs to, from tensors at `addresses`.
  Replay gather_replay(std::size_t instruction, const std::vector<void*>& addresses, Stream stream) const;
  // The call's parameters, with copies in `scratch` for those that it would update.
  std::vector<TensorView> with_scratch_statistics(const ForwardArgs& args,
                                                  std::vector<Buffer>& scratch) const;
  OpProfile describe(const Part& part) const;

  std::shared_ptr<compat::Engine> engine_;
  AllReduce all_reduce_;
  Settings settings_;
  Shape input_shape_;
  core::Network network_;  // Partitioned.
  core::Parts parts_;
  std::vector<core::Terminal> terminals_;
  Shape output_shape_;
  std::vector<TensorInfo> more_inputs_, more_outputs_;
  std::vector<ParameterInfo> parameters_;
  Planned planned_;
  Pass forward_, backward_;
  // For each instruction.
  std::vector<std::vector<TensorId>> reads_, writes_;
  std::vector<std::size_t> joins_;  // See plan_joins.
  std::vector<std::string> range_names_;
  // Backward overwrites saved tensors in the first, and keeps them in the second unless the plan's options
  // say otherwise. Forward takes the first.
  Layout frugal_, lasting_;
  std::vector<AuditedRegion> regions_;
  mutable std::mutex auditing_;
  mutable std::atomic<std::size_t> checked_forwards_ = 0, checked_backwards_ = 0;
  mutable std::atomic<bool> mismatched_ = false;  // An op has, since the last checked forward pass began.
};

}  // namespace twinfuse::layers
