// Setting an Executable up. call.cpp runs it.
#include "runtime/executable.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "compat/check/fault.hpp"
#include "network/shapes.hpp"
#include "ops/op_name.hpp"
#include "runtime/overlap.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::layers {
namespace {

void prepare_fault(const PlantedFault& fault, std::vector<compat::Instruction>& instructions) {
  const auto hit = [&](const compat::Instruction& each) { return compat::targets(fault, each); };
  core::require(fault.kind == PlantedFault::Kind::kNone || std::ranges::any_of(instructions, hit),
                "The planted fault needs ", compat::target_of(fault.kind), ", and the layer has none",
                fault.layer.empty() ? "" : core::text(" at or below '", fault.layer, "'"), ".");
  for (compat::Instruction& each : instructions) compat::miswire(fault, each);
}

}  // namespace

Executable::Executable(std::shared_ptr<compat::Engine> engine, const Layer& layer, const InputShape& input,
                       const PlanOptions& options, bool plain)
    : engine_(std::move(engine)),
      all_reduce_(options.all_reduce),
      input_shape_(core::input_shape(layer.network(), input)),
      network_(core::partitioned(layer.network())),
      parts_(network_, input_shape_, options.input_gradient, all_reduce_ != nullptr),
      terminals_(core::terminals(network_)),
      output_shape_(dense_view("y").shape),
      parameters_(layer.parameters()) {
  const compat::Platform& platform = engine_->platform;
  core::require(input.dtype != DType::kF64 || !platform.device->is_gpu(),
                "The GPU backends compute in f16, bf16 or f32; only the reference backend has f64.");
  const bool tf32 = options.tf32.value_or(engine_->options.tf32);
  settings_ = {input.dtype,
               tf32 && input.dtype == DType::kF32 && platform.device->is_gpu(),
               core::has_backward(layer.network()),
               options.input_gradient,
               options.frozen_bn_gradients,
               platform.choice == BackendChoice::kAuto,
               all_reduce_ != nullptr,
               plain};
  planned_ = plan_layer(*engine_, layer, network_, input_shape_, settings_, options.retune);
  if (input.n > 0 && !plain) prepare_fault(engine_->options.fault, planned_.instructions);
  planned_.report.spec = to_string(Spec{layer, input, tf32});
  planned_.report.backend = to_string(platform.choice);
  planned_.report.device = platform.description();
  for (const OpReport& op : planned_.report.ops) {
    for (const CandidateReport& run : op.runs)
      range_names_.push_back(op.layer + ": " + core::short_name(run.op));
  }
  for (const core::Terminal& each : terminals_) {
    const TensorInfo info{each.name, parts_.shape(each.node), each.has_gradient};
    if (each.role == core::Terminal::Role::kMoreInput) more_inputs_.push_back(info);
    if (each.role == core::Terminal::Role::kMoreOutput) more_outputs_.push_back(info);
  }
  guard_raw_sums();
  find_regions();
  list_reads_and_writes();
  if (!engine_->options.replay_directory.empty()) keep_for_replays();
  describe_passes();
  choose_joins(options.overlap_weight_gradients && platform.device->has_side_streams());
  frugal_ = lay_out_memory(true);
  lasting_ = options.single_backward ? frugal_ : lay_out_memory(false, frugal_.dense_bytes);
}

bool Executable::outdated() const {
  return std::ranges::any_of(planned_.instructions, [&](const compat::Instruction& each) {
    return engine_->selector.is_banned(*each.kernel);
  });
}

TensorView Executable::dense_view(const std::string& name) const {
  return dense_view(std::ranges::find_if(terminals_, [&](const core::Terminal& each) {
                      return each.name == name || each.gradient_name == name;
                    })->node);
}

const TensorView& Executable::view_of(const External& external, const ForwardArgs* forward,
                                      const BackwardArgs* backward) const {
  static const TensorView kAbsent;
  if (external.slot.activation) {
    const core::Terminal& terminal = terminals_[external.index];
    if (forward != nullptr) return value_in(*forward, terminal);
    return external.is_gradient ? gradient_in(*backward, terminal) : value_in(*backward, terminal);
  }
  if (external.role == Role::kParameter)
    return (forward != nullptr ? forward->parameters : backward->parameters)[external.index];
  return backward->gradients.empty() ? kAbsent : backward->gradients[external.index];
}

void Executable::guard_raw_sums() {
  std::map<TensorId, bool> exact;  // By the tensor of the sums.
  for (compat::Instruction& each : planned_.instructions) {
    const bool summed_exactly =
        exact.try_emplace(each.tensors[core::Port::kMoment1], each.kernel->exact).first->second;
    if (compat::finalizes_raw_sums(each.kernel->op))
      each.guard = engine_->checker.ranges().guard_for(each, summed_exactly);
  }
}

double Executable::residue(std::size_t first, std::size_t end) const {
  double most = 0;
  for (std::size_t i = 0; i < planned_.instructions.size(); ++i) {
    const compat::Instruction& each = planned_.instructions[i];
    if (const std::size_t member = planned_.member_of_instruction[i]; member < first || member >= end)
      continue;
    if (each.guard.note != nullptr) most = std::max(most, core::kErrorInRange / each.guard.most_deviations);
    if (each.kernel->op.kind == core::OpKind::kNorm)
      most = std::max(most, 4 * core::unit_roundoff(DType::kF32));
  }
  return most;
}

// A plain run of a synchronized layer would need exchanges of its own, which the other ranks do not make.
void Executable::find_regions() {
  const std::vector<Member>& members = planned_.lowered.members;
  if (settings_.plain || settings_.synchronized || planned_.instructions.empty()) return;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].joined) {
      regions_.back().end = i + 1;
    } else if (members[i].has_batch_norm) {
      regions_.push_back({i, i + 1});
    }
  }
}

void Executable::list_reads_and_writes() {
  for (const compat::Instruction& instruction : planned_.instructions) {
    auto &reads = reads_.emplace_back(), &writes = writes_.emplace_back();
    for (const core::PortInfo& info : core::ports(instruction.kernel->op)) {
      if (info.transient) continue;
      if (info.reads()) reads.push_back(instruction.tensors[info.port]);
      if (info.writes()) writes.push_back(instruction.tensors[info.port]);
    }
  }
}

// A replay needs a member's inputs at whichever of its instructions goes wrong. Backward is not given z.
void Executable::keep_for_replays() {
  const Lowered& lowered = planned_.lowered;
  std::vector<std::vector<TensorId>> forward(lowered.members.size()), backward(forward.size());
  for (std::size_t i = 0; i < forward.size(); ++i) {
    const Member& member = lowered.members[i];
    const auto first = lowered.parameters.begin() + static_cast<std::ptrdiff_t>(member.first_parameter);
    backward[i] = forward[i] = {first, first + static_cast<std::ptrdiff_t>(member.parameter_count)};
    const core::Part part = parts_.take(i, i + 1);
    for (std::size_t next = 0; const core::Terminal& terminal : core::terminals(part.network)) {
      const Crossing& crossing = lowered.crossings.at(part.origins[next++]);
      const TensorId kept = (terminal.is_output() ? crossing.gradient : crossing.value).tensor;
      if (!terminal.is_output()) forward[i].push_back(kept);
      if (terminal.role != core::Terminal::Role::kZ && kept != kNoTensor) backward[i].push_back(kept);
    }
  }
  for (std::size_t i = 0; i < reads_.size(); ++i)
    std::ranges::copy(
        (i < planned_.forward_instructions ? forward : backward)[planned_.member_of_instruction[i]],
        std::back_inserter(reads_[i]));
}

void Executable::describe_passes() {
  forward_.end = backward_.begin = planned_.forward_instructions;
  backward_.end = planned_.instructions.size();

  for (Pass* pass : {&forward_, &backward_}) {
    pass->entering.resize(pass->end);
    pass->leaving.resize(pass->end);
  }

  std::vector<std::vector<std::size_t>> users(planned_.lowered.program.tensor_bytes.size());
  for (std::size_t i = 0; i < backward_.end; ++i) {
    for (const auto* tensors : {&reads_[i], &writes_[i]}) {
      for (const TensorId tensor : *tensors) users[tensor].push_back(i);
    }
  }

  const auto add = [&](Pass& pass, External external) {
    if (external.tensor == kNoTensor) return;
    for (const std::size_t i : users[external.tensor]) {
      if (i < pass.begin || i >= pass.end) continue;
      const bool reads = std::ranges::count(reads_[i], external.tensor) > 0;
      const bool writes = std::ranges::count(writes_[i], external.tensor) > 0;
      if (external.first < 0) {
        external.first = static_cast<int>(i);
        external.read = reads;
      }
      external.last = static_cast<int>(i);
      external.written |= writes;
      external.skippable &= writes && writes_[i].size() == 1;
    }
    if (external.read) pass.entering[external.first].push_back(pass.externals.size());
    if (external.written) pass.leaving[external.last].push_back(pass.externals.size());
    pass.externals.push_back(std::move(external));
  };
  const Lowered& lowered = planned_.lowered;
  for (std::size_t i = 0; i < terminals_.size(); ++i) {
    const core::Terminal& terminal = terminals_[i];
    const Crossing& crossing = lowered.crossings.at(terminal.node);
    const Slot value{terminal.name, dense_view(terminal.node), true},
        gradient{terminal.gradient_name, value.dense, true};
    add(forward_, {value, terminal.is_output() ? Role::kOutput : Role::kInput, i, crossing.value.tensor});
    if (terminal.role != core::Terminal::Role::kZ)
      add(backward_, {value, Role::kInput, i, crossing.value.tensor});
    add(backward_,
        {gradient, terminal.is_output() ? Role::kInput : Role::kGradient, i, crossing.gradient.tensor, true});
  }
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const ParameterInfo& info = parameters_[i];
    const TensorView dense = info.view(nullptr, working_dtype(info, settings_.dtype));
    const char* advice = info.kind == ParameterKind::kBias
                             ? " A bias has one value per output channel; a tensor shaped like the output "
                               "goes in z, with the residual option on."
                             : "";
    add(forward_, {{info.name, dense, false, advice}, Role::kParameter, i, lowered.parameters[i]});
    add(backward_, {{info.name, dense, false, advice}, Role::kParameter, i, lowered.parameters[i]});
    add(backward_,
        {{core::kGradientPrefix + info.name, dense, false}, Role::kGradient, i, lowered.gradients[i]});
  }
}

void Executable::choose_joins(bool overlap) {
  if (overlap) {
    joins_ = plan_joins(planned_.instructions, reads_, writes_);
  } else {
    joins_.resize(planned_.instructions.size());
    std::iota(joins_.begin(), joins_.end(), 1);
  }
}

}  // namespace twinfuse::layers
