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
      layer_(layer),
      all_reduce_(options.all_reduce),
      input_shape_(core::input_shape(layer.network(), input)),
      output_shape_(core::output_shape(layer.network(), input_shape_, all_reduce_ != nullptr)),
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
  planned_ = plan_layer(*engine_, layer, input_shape_, settings_, options.retune);
  if (input.n > 0 && !plain) prepare_fault(engine_->options.fault, planned_.instructions);
  planned_.report.spec = to_string(Spec{layer, input, tf32});
  planned_.report.backend = to_string(platform.choice);
  planned_.report.device = platform.description();
  for (const OpReport& op : planned_.report.ops) {
    for (const CandidateReport& run : op.runs)
      range_names_.push_back(op.layer + ": " + core::short_name(run.op));
  }
  guard_raw_sums();
  find_regions();
  list_reads_and_writes();
  describe_passes();
  choose_joins(options.overlap_weight_gradients && platform.device->has_side_streams());
  lay_out_memory(options.single_backward);
}

bool Executable::outdated() const {
  return std::ranges::any_of(planned_.instructions, [&](const compat::Instruction& each) {
    return engine_->selector.is_banned(*each.kernel);
  });
}

Layer Executable::part(std::size_t first, std::size_t end) const {
  const std::int64_t channels = planned_.lowered.members[first].input[3];
  return Layer(std::make_shared<core::Network>(layer_.network().slice(first, end, channels)));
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

// A plain run of a synchronized layer would need exchanges of its own, which the other ranks do not make.
void Executable::find_regions() {
  const std::vector<Member>& members = planned_.lowered.members;
  if (settings_.plain || settings_.synchronized || planned_.instructions.empty()) return;
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].joined) {
      regions_.back().end = i + 1;
    } else if (members[i].has_batch_norm) {
      regions_.push_back({i, i + 1, members[i].path});
    }
  }
}

void Executable::list_reads_and_writes() {
  for (const compat::Instruction& instruction : planned_.instructions) {
    auto &reads = reads_.emplace_back(), &writes = writes_.emplace_back();
    for (const core::PortInfo& info : core::ports(instruction.kernel->op)) {
      if (info.reads()) reads.push_back(instruction.tensors[info.port]);
      if (info.writes()) writes.push_back(instruction.tensors[info.port]);
    }
  }
  if (engine_->options.replay_directory.empty()) return;
  // A replay needs a layer's inputs at whichever of its instructions goes wrong.
  const Lowered& lowered = planned_.lowered;
  for (std::size_t i = 0; i < reads_.size(); ++i) {
    const Member& member = lowered.members[planned_.member_of_instruction[i]];
    const auto first = lowered.parameters.begin() + static_cast<std::ptrdiff_t>(member.first_parameter);
    reads_[i].insert(reads_[i].end(), first, first + static_cast<std::ptrdiff_t>(member.parameter_count));
    reads_[i].push_back(member.x);
    const TensorId other = i < planned_.forward_instructions ? lowered.z : member.dy;
    if (other != kNoTensor) reads_[i].push_back(other);
  }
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
  const auto activation = [&](Pass& pass, const char* name, const Shape& shape, Role role, std::size_t index,
                              TensorId tensor) {
    add(pass, {{name, {nullptr, settings_.dtype, shape}, true}, role, index, tensor});
  };
  const Lowered& lowered = planned_.lowered;
  // The indices are those of the lists in forward() and backward().
  activation(forward_, "x", input_shape_, Role::kInput, 0, lowered.x);
  activation(forward_, "z", output_shape_, Role::kInput, 1, lowered.z);
  activation(forward_, "y", output_shape_, Role::kOutput, 2, lowered.y);
  activation(backward_, "x", input_shape_, Role::kInput, 0, lowered.x);
  activation(backward_, "dy", output_shape_, Role::kInput, 1, lowered.dy);
  activation(backward_, "dx", input_shape_, Role::kGradient, 2, lowered.dx);
  activation(backward_, "dz", output_shape_, Role::kGradient, 3, lowered.dz);
  activation(backward_, "y", output_shape_, Role::kInput, 4, lowered.y);
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const ParameterInfo& info = parameters_[i];
    const TensorView dense = info.view(nullptr, working_dtype(info, settings_.dtype));
    const char* advice = info.kind == ParameterKind::kBias
                             ? " A bias has one value per output channel; a tensor shaped like the output "
                               "goes in z, with the residual option on."
                             : "";
    add(forward_, {{info.name, dense, false, advice}, Role::kParameter, i, lowered.parameters[i]});
    add(backward_, {{info.name, dense, false, advice}, Role::kParameter, i, lowered.parameters[i]});
    add(backward_, {{"grad." + info.name, dense, false}, Role::kGradient, i, lowered.gradients[i]});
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

void Executable::lay_out_memory(bool single_backward) {
  const std::vector<std::size_t>& tensor_bytes = planned_.lowered.program.tensor_bytes;
  const auto split = static_cast<int>(forward_.end), end = static_cast<int>(backward_.end);
  std::map<TensorId, Lifetime> internal;
  std::vector<int> busy_until(tensor_bytes.size());  // An instruction uses its tensors until it is joined.
  for (int i = 0; i < end; ++i) {
    for (const auto& tensors : {reads_[i], writes_[i], std::vector{planned_.instructions[i].workspace}}) {
      for (const TensorId tensor : tensors) {
        if (tensor == kNoTensor) continue;
        busy_until[tensor] = std::max(busy_until[tensor], static_cast<int>(joins_[i]) - 1);
        internal.try_emplace(tensor, Lifetime{tensor_bytes[tensor], i}).first->second.last =
            busy_until[tensor];
      }
    }
  }

  // Parameters and their gradients always have room for a dense copy, and so does a gradient that an
  // instruction writes even when it is not wanted. Other activations get theirs beyond the dense workspace.
  std::vector<Lifetime> lifetimes;
  std::vector<Place*> places;
  std::vector<External*> beyond;
  for (Pass* pass : {&forward_, &backward_}) {
    for (External& external : pass->externals) {
      internal.erase(external.tensor);
      if (external.first < 0) continue;
      if (external.slot.activation && (external.role != Role::kGradient || external.skippable)) {
        beyond.push_back(&external);
        continue;
      }
      const int last = pass == &backward_ ? busy_until[external.tensor] : external.last;
      lifetimes.push_back({external.slot.bytes(), external.first, last});
      places.push_back(&external.staging);
    }
  }
  internals_.reserve(internal.size());  // `places` points into it.
  for (auto [tensor, lifetime] : internal) {
    lifetime.saved = lifetime.first < split && lifetime.last >= split;
    if (lifetime.saved && !single_backward) lifetime.last = end;
    lifetimes.push_back(lifetime);
    places.push_back(&internals_.emplace_back(tensor, Place{}).second);
  }

  const MemoryMap map = map_memory(lifetimes);
  for (std::size_t i = 0; i < places.size(); ++i) *places[i] = map.places[i];
  saved_bytes_ = map.saved_bytes;
  // An empty batch needs one zero to clear the gradients from.
  any_bytes_ = dense_bytes_ = end == 0 ? core::Device::kAlignment : map.workspace_bytes;
  std::size_t forward_end = dense_bytes_, backward_end = dense_bytes_;
  for (External* external : beyond) {
    std::size_t& next = external->first < split ? forward_end : backward_end;
    external->staging.offset = std::exchange(next, next + core::aligned(external->slot.bytes()));
    any_bytes_ = std::max(any_bytes_, next);
  }
}

}  // namespace twinfuse::layers
