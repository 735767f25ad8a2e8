// A planned layer with its memory laid out: what a public Plan runs.
#pragma once

#include <memory>

#include "layers/boundary.hpp"
#include "layers/memory_map.hpp"
#include "layers/planner.hpp"
#include "twinfuse/profile.hpp"

namespace twinfuse::layers {

class Executable {
 public:
  // What a call has just queued: an instruction, or a conversion of one of the caller's tensors beside it.
  struct Part {
    std::size_t instruction;
    const Slot* converted = nullptr;
    DType dtype = DType::kF32;  // The caller's, in a conversion.
  };
  using Tracer = std::function<void(const Part&)>;

  Executable(std::shared_ptr<compat::Engine> engine, const Layer& layer, const InputShape& input,
             const PlanOptions& options);

  const Shape& input_shape() const { return input_shape_; }
  const Shape& output_shape() const { return output_shape_; }
  DType dtype() const { return settings_.dtype; }
  const std::vector<ParameterInfo>& parameters() const { return parameters_; }
  std::size_t saved_bytes() const { return saved_bytes_; }
  std::size_t workspace_bytes(Layouts layouts) const {
    return layouts == Layouts::kAny ? any_bytes_ : dense_bytes_;
  }
  const PlanReport& report() const { return planned_.report; }
  bool outdated() const;

  void forward(const ForwardArgs& args) const { forward(args, all_reduce_, nullptr); }
  void backward(const BackwardArgs& args) const { backward(args, all_reduce_, nullptr); }
  Profile profile(ForwardArgs forward_args, std::optional<BackwardArgs> backward_args) const;

 private:
  enum class Role { kInput, kOutput, kParameter, kGradient };

  // One of the caller's tensors in one pass.
  struct External {
    Slot slot;
    Role role;
    std::size_t index;  // Among the parameters or gradients, or among the pass's activations.
    TensorId tensor;
    int first = -1, last = -1;  // The instructions that use it.
    bool read = false, written = false;
    bool skippable =
        true;            // No instruction reads it but to update it, or writes it along with something else.
    Place staging = {};  // Its dense copy, if the caller's view needs one.
  };

  struct Pass {
    std::size_t begin = 0, end = 0;
    std::vector<External> externals;
    // For each instruction, the externals that it is the first to read, and those written that it is the last
    // to use.
    std::vector<std::vector<std::size_t>> entering, leaving;
  };

  class Call;

  // A call with a tracer stays on one stream.
  void forward(const ForwardArgs& args, const AllReduce& all_reduce, const Tracer* tracer) const;
  void backward(const BackwardArgs& args, const AllReduce& all_reduce, const Tracer* tracer) const;
  void list_reads_and_writes();
  void describe_passes();
  void choose_joins(bool overlap);
  void lay_out_memory(bool single_backward);
  // Of the layer that an instruction belongs to, from tensors at `addresses`.
  Replay gather_replay(std::size_t instruction, const std::vector<void*>& addresses, Stream stream) const;
  // The call's parameters, with copies in `scratch` for those that it would update.
  std::vector<TensorView> with_scratch_statistics(const ForwardArgs& args,
                                                  std::vector<Buffer>& scratch) const;
  OpProfile describe(const Part& part) const;

  std::shared_ptr<compat::Engine> engine_;
  AllReduce all_reduce_;
  Settings settings_;
  Shape input_shape_, output_shape_;
  std::vector<ParameterInfo> parameters_;
  Planned planned_;
  Pass forward_, backward_;
  // For each instruction.
  std::vector<std::vector<TensorId>> reads_, writes_;
  std::vector<std::size_t> joins_;  // See plan_joins.
  std::vector<std::string> range_names_;
  std::vector<std::pair<TensorId, Place>> internals_;
  std::size_t saved_bytes_ = 0, dense_bytes_ = 0, any_bytes_ = 0;
};

}  // namespace twinfuse::layers
