// Executable::Audit: it gathers a region's inputs and results from the live call.
#include "runtime/audit.hpp"

#include <algorithm>

#include "compat/check/slices.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::layers {
Executable::Audit::Audit(const Executable& plan, const AuditedRegion& region, const Live& live)
    : plan_(plan),
      region_(region),
      live_(live),
      pass_(live.forward != nullptr ? plan.forward_ : plan.backward_),
      device_(*plan.engine_->platform.device),
      stream_(live.forward != nullptr ? live.forward->stream : live.backward->stream),
      comparator_(plan.engine_->platform, stream_),
      part_(plan.parts_.take(region.first, region.end, true)) {
  for (std::size_t i = pass_.begin; i < pass_.end; ++i) {
    if (!in_region(i) || !(*live.runs)[i]) continue;
    first_ = first_.value_or(i);
    last_ = i;
  }
  active_ = first_.has_value();
  attempt([&] { prepare(); });
}

bool Executable::Audit::in_region(std::size_t instruction) const {
  const std::size_t member = plan_.planned_.member_of_instruction[instruction];
  return member >= region_.first && member < region_.end;
}

std::optional<std::size_t> Executable::Audit::last_writer(TensorId tensor, std::size_t first,
                                                          std::size_t end) const {
  for (std::size_t i = pass_.end; i-- > pass_.begin;) {
    const std::size_t member = plan_.planned_.member_of_instruction[i];
    if (member >= first && member < end && std::ranges::count(plan_.writes_[i], tensor) > 0)
      return (*live_.runs)[i] ? std::optional(i) : std::nullopt;
  }
  return std::nullopt;
}

// Whether a tensor of the forward pass still has its memory at the region's first instruction.
bool Executable::Audit::is_intact(TensorId tensor) const {
  for (std::size_t i = first_.value_or(0); i < plan_.reads_.size(); ++i) {
    if (std::ranges::count(plan_.reads_[i], tensor) + std::ranges::count(plan_.writes_[i], tensor) > 0)
      return true;
  }
  return false;
}

// A view that the live call has no use for may be absent or wrong, which is no reason to fail it.
void Executable::Audit::attempt(const std::function<void()>& action) {
  try {
    if (active_) action();
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    if (code != ErrorCode::kOutOfMemory && code != ErrorCode::kUnsupported &&
        code != ErrorCode::kInvalidArgument)
      throw;
    skip();
  }
}

void Executable::Audit::skip() {
  active_ = false;
  plan_.engine_->checker.count_region(std::nullopt);
}

// Whether the plain run cannot be expected to repeat what that instruction of the forward pass did: it left
// its form's range, or it used running statistics that a training pass has moved since.
bool Executable::Audit::is_unrepeatable(const compat::Instruction& instruction,
                                        const BufferView& saved) const {
  using core::Port;
  const core::Op& op = instruction.kernel->op;
  const bool frozen = op.kind == core::OpKind::kFinalize && op.mode == Mode::kFrozen;
  if (!frozen && instruction.guard.note == nullptr) return false;
  const Lowered& lowered = plan_.planned_.lowered;
  const auto copy_of = [&](Port port) {
    const auto found = std::ranges::find(lowered.parameters, instruction.tensors[port]);
    if (found == lowered.parameters.end())
      return plan_.saved_address(instruction.tensors[port], saved);  // A constant.
    return parameters_.at(found - lowered.parameters.begin() -
                          lowered.members[region_.first].first_parameter);
  };
  core::Args args;
  for (const Port port : {Port::kMean, Port::kInvStd})
    args[port] = plan_.saved_address(instruction.tensors[port], saved);
  if (args[Port::kInvStd] == nullptr) return false;
  if (!frozen) {
    args[Port::kGamma] = copy_of(Port::kGamma);
    return args[Port::kMean] != nullptr && args[Port::kGamma] != nullptr &&
           compat::is_out_of_range(instruction, args, device_, stream_);
  }
  const auto invstd = per_channel(op, args[Port::kInvStd]),
             variance = per_channel(op, copy_of(Port::kRunningVar));
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    if (std::abs(invstd[c] * std::sqrt(variance[c] + op.eps) - 1) > 1e-5) return true;
  }
  return false;
}

std::vector<double> Executable::Audit::per_channel(const core::Op& op, const void* data) const {
  std::vector<double> stored(op.shape.c), values(op.shape.c);
  device_.copy(stored.data(), data, op.shape.c * size_of(op.stat_dtype()), stream_);
  for (std::int64_t c = 0; c < op.shape.c; ++c) values[c] = core::load(stored.data(), op.stat_dtype(), c);
  return values;
}

void Executable::Audit::find_plain() {
  const std::lock_guard lock(plan_.auditing_);
  if (!region_.plain || region_.plain->outdated()) {
    const Settings& settings = plan_.settings_;
    const Shape& input = part_.input;
    PlanOptions options;
    options.tf32 = settings.tf32;
    options.input_gradient = part_.input_gradient;
    options.frozen_bn_gradients = settings.frozen_bn_gradients;
    options.overlap_weight_gradients = false;
    options.single_backward = true;
    region_.plain = std::make_shared<const Executable>(
        plan_.engine_, Layer(std::make_shared<core::Network>(part_.network)),
        InputShape{input[0], input[1], input[2], settings.dtype}, options, true);
  }
  plain_ = region_.plain;
}

// In one piece, as each allocation waits for the device.
void Executable::Audit::allocate(const Pieces& pieces) {
  std::vector<std::size_t> sizes;
  sizes.reserve(pieces.size());
  for (const auto& [place, bytes] : pieces) sizes.push_back(bytes);
  const std::vector<void*> carved = memory_.emplace_back(plan_.engine_->platform.device).carve(sizes);
  for (std::size_t i = 0; i < pieces.size(); ++i) *pieces[i].first = carved[i];
}

// The live pass updates the running statistics, and a gradient hook may update anything.
void Executable::Audit::copy_parameters() {
  const Lowered& lowered = plan_.planned_.lowered;
  const auto given = live_.forward != nullptr ? live_.forward->parameters : live_.backward->parameters;
  std::size_t index = lowered.members[region_.first].first_parameter;
  parameters_.resize(plain_->parameters_.size());
  Pieces pieces;
  for (std::size_t i = 0; i < parameters_.size(); ++i)
    pieces.emplace_back(&parameters_[i], lowered.program.tensor_bytes[lowered.parameters[index + i]]);
  allocate(pieces);
  for (std::size_t i = 0; i < parameters_.size(); ++i, ++index) {
    const ParameterInfo& info = plan_.parameters_[index];
    const Slot slot{info.name, info.view(nullptr, working_dtype(info, plan_.dtype())), false};
    const TensorView view = checked_view(slot, given[index], false, device_);
    device_.convert(conversion(view, placed_at(slot.dense, parameters_[i])), stream_);
    if (live_.forward != nullptr && !info.trainable()) {
      if (Result* const result = add_result(info.name, slot.dense, {lowered.parameters[index]}))
        result->is_mean = info.kind == ParameterKind::kRunningMean;
    }
    if (live_.backward != nullptr && info.trainable() && (*live_.needed)[lowered.gradients[index]])
      add_result(core::kGradientPrefix + info.name, slot.dense, {lowered.gradients[index]});
  }
}

// A fusion can put several members' gradients into one tensor, in turn, so earlier members do not count. It
// can also move the writing of a gradient into a later member, and that of a running statistic into an
// earlier one.
Executable::Audit::Result* Executable::Audit::add_result(const std::string& name, const TensorView& dense,
                                                         const Held& held) {
  const bool statistic = std::ranges::count(plan_.planned_.lowered.parameters, held.tensor) > 0;
  const auto writer = last_writer(held.tensor, statistic ? 0 : region_.first,
                                  live_.forward != nullptr ? region_.end : SIZE_MAX);
  if (!writer) return nullptr;
  Result& result = results_.emplace_back(Result{name, dense});
  taps_.push_back({held, *writer, &result.live, dense});
  return &result;
}

// Returns false unless the caller brings that tensor to this call.
bool Executable::Audit::take_callers(const std::string& name, const Held& held, const TensorView& dense) {
  const auto external = std::ranges::find(pass_.externals, held.tensor, &External::tensor);
  if (external == pass_.externals.end() || external->role != Role::kInput || !(*live_.needed)[held.tensor])
    return false;
  TensorView& view = given_[name] =
      checked_view(external->slot, plan_.view_of(*external, live_.forward, live_.backward), false, device_);
  view.data = static_cast<std::byte*>(view.data) +
              held.slice.first * view.strides.back() * static_cast<std::int64_t>(size_of(view.dtype));
  view.shape = dense.shape;
  takes_views_ = true;
  return true;
}

// A backward pass that does not need an input may not have it, and then there is no audit.
void Executable::Audit::take_input(const core::Terminal& terminal, core::NodeId origin) {
  const Lowered& lowered = plan_.planned_.lowered;
  const Crossing& crossing = lowered.crossings.at(origin);
  const TensorView dense = plan_.dense_view(origin);
  const bool backward = live_.backward != nullptr;
  if (backward &&
      terminal.role ==
          core::Terminal::Role::kZ) {  // Past a ReLU it reaches the gradients through the decisions alone.
    const core::Activate* const last = part_.network.as<core::Activate>(part_.network.last());
    active_ = active_ && (last == nullptr || last->stage.is_relu_or_none());
    zeros_.push_back(terminal.name);
  } else if (!take_callers(terminal.name, crossing.value, dense)) {
    const TensorId tensor = crossing.value.tensor;
    active_ = active_ && is_intact(tensor) && (!backward || !lowered.external.contains(tensor));
    taps_.push_back({crossing.value, first_.value_or(0), &(given_[terminal.name] = dense).data, dense});
  }
  if (!backward || crossing.gradient.tensor == kNoTensor || !(*live_.needed)[crossing.gradient.tensor])
    return;
  Result* const result = add_result(terminal.gradient_name, dense, crossing.gradient);
  if (result != nullptr && crossing.relu && crossing.gated_in >= region_.first &&
      crossing.gated_in < region_.end)
    result->gate = plan_.decisions(*crossing.relu, *live_.backward);
}

void Executable::Audit::take_output_gradient(const core::Terminal& terminal, core::NodeId origin) {
  const Held& gradient = plan_.planned_.lowered.crossings.at(origin).gradient;
  const TensorView dense = plan_.dense_view(origin);
  unused_.push_back(terminal.name);
  jittered_gradients_[terminal.gradient_name] = dense;
  if (take_callers(terminal.gradient_name, gradient, dense)) return;
  if (const auto writer = last_writer(gradient.tensor, region_.end, SIZE_MAX)) {
    taps_.push_back({gradient, *writer, &(given_[terminal.gradient_name] = dense).data, dense});
  } else {
    zeros_.push_back(terminal.gradient_name);
  }
}

void Executable::Audit::prepare() {
  const Lowered& lowered = plan_.planned_.lowered;
  const std::vector<core::Terminal> terminals = core::terminals(part_.network);
  for (std::size_t i = 0; i < terminals.size(); ++i) {
    const core::Terminal& terminal = terminals[i];
    const core::NodeId origin = part_.origins[i];
    if (!terminal.is_output()) {
      take_input(terminal, origin);
    } else if (live_.backward != nullptr) {
      take_output_gradient(terminal, origin);
    } else if (part_.network.as<core::Input>(terminal.node) != nullptr ||
               add_result(terminal.name, plan_.dense_view(origin), lowered.crossings.at(origin).value) ==
                   nullptr) {
      unused_.push_back(terminal.name);
    }
  }
  if (!active_) return;
  find_plain();
  copy_parameters();
  if (live_.forward != nullptr) return;
  for (std::size_t i = 0; i < plan_.forward_.end; ++i) {
    if (in_region(i) && is_unrepeatable(plan_.planned_.instructions[i], live_.backward->saved)) return skip();
  }
  for (std::size_t i = 0; i < lowered.deciders.size(); ++i) {
    const std::size_t member = lowered.deciders[i].member;
    if (member >= region_.first && member < region_.end)
      decisions_.push_back(plan_.decisions(i, *live_.backward));
  }
}

// What the region's last instruction writes is compared where it lies.
void Executable::Audit::take_taps(std::size_t instruction) {
  const auto stays = [&](const Tap& tap) { return tap.instruction == last_ && tap.held.slice.pitch == 0; };
  for (const Tap& tap : taps_) {
    if (tap.instruction != instruction) continue;
    void* const live = (*live_.addresses)[tap.held.tensor];
    if (stays(tap)) {
      *tap.copy = live;
      continue;
    }
    if (*tap.copy == nullptr) {
      Pieces pieces;
      for (const Tap& each : taps_) {
        if (!stays(each)) pieces.emplace_back(each.copy, bytes_of(each.dense));
      }
      allocate(pieces);
    }
    compat::copy_slice(device_, {*tap.copy}, {live, tap.held.slice}, tap.dense.shape, tap.dense.dtype,
                       stream_);
  }
}

void Executable::Audit::after(std::size_t instruction, const compat::SaveReplay& save) {
  const Result* failed = nullptr;
  attempt([&] {
    const compat::Instruction& done = plan_.planned_.instructions[instruction];
    if (done.guard.note != nullptr && in_region(instruction) &&
        compat::is_out_of_range(done, done.args(*live_.addresses), device_, stream_))
      return skip();
    take_taps(instruction);
    if (instruction == last_ && !results_.empty()) failed = judge();
  });
  if (failed != nullptr) plan_.engine_->checker.respond(describe(*failed), nullptr, save);
}

}  // namespace twinfuse::layers
