#include "runtime/audit.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "runtime/jitter.hpp"

namespace twinfuse::layers {
namespace {

// A result passes within this many roundings. Beyond that, what jittered runs show is added twice over.
constexpr double kAuditRoundings = 16, kNoiseFactor = 2;
constexpr std::uint64_t kJitteredRuns = 8;

// Sums in another order and TF32 move even an f32 result, and a fault in the wiring is far larger.
double audit_unit(DType dtype) {
  return std::max(core::unit_roundoff(dtype), core::unit_roundoff(DType::kF16));
}

std::size_t bytes_of(const TensorView& dense) { return element_count(dense.shape) * size_of(dense.dtype); }

TensorView placed_at(TensorView dense, void* data) {
  dense.data = data;
  return dense;
}

}  // namespace

Executable::Audit::Audit(const Executable& plan, const AuditedRegion& region, const Live& live)
    : plan_(plan),
      region_(region),
      live_(live),
      pass_(live.forward != nullptr ? plan.forward_ : plan.backward_),
      device_(*plan.engine_->platform.device),
      stream_(live.forward != nullptr ? live.forward->stream : live.backward->stream),
      comparator_(plan.engine_->platform, stream_) {
  for (std::size_t i = pass_.begin; i < pass_.end; ++i) {
    if (!in_region(i) || !(*live.runs)[i]) continue;
    first_ = first_.value_or(i);
    last_ = i;
  }
  // A backward pass that does not need x may not have it.
  const bool has_x = live.forward != nullptr || (*live.needed)[plan.planned_.lowered.members[region.first].x];
  active_ = first_ && has_x;
  attempt([&] { prepare(); });
}

bool Executable::Audit::in_region(std::size_t instruction) const {
  const std::size_t member = plan_.planned_.member_of_instruction[instruction];
  return member >= region_.first && member < region_.end;
}

// A fusion can put several members' gradients into one tensor, in turn, so earlier members do not count.
std::optional<std::size_t> Executable::Audit::last_writer(TensorId tensor, std::size_t from_member) const {
  for (std::size_t i = pass_.end; i-- > pass_.begin;) {
    if (plan_.planned_.member_of_instruction[i] >= from_member &&
        std::ranges::count(plan_.writes_[i], tensor) > 0)
      return (*live_.runs)[i] ? std::optional(i) : std::nullopt;
  }
  return std::nullopt;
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
    const auto index =
        std::ranges::find(lowered.parameters, instruction.tensors[port]) - lowered.parameters.begin();
    return parameters_.at(index - lowered.members[region_.first].first_parameter);
  };
  core::Args args;
  for (const Port port : {Port::kMean, Port::kInvStd})
    args[port] = plan_.saved_address(instruction.tensors[port], saved);
  if (args[Port::kInvStd] == nullptr) return false;
  if (!frozen) {
    args[Port::kGamma] = copy_of(Port::kGamma);
    return args[Port::kMean] != nullptr && compat::is_out_of_range(instruction, args, device_, stream_);
  }
  const auto download = [&](const void* data) {
    std::vector<double> room(op.shape.c);
    device_.copy(room.data(), data, op.shape.c * size_of(op.stat_dtype()), stream_);
    return room;
  };
  const auto invstd = download(args[Port::kInvStd]), variance = download(copy_of(Port::kRunningVar));
  for (std::int64_t c = 0; c < op.shape.c; ++c) {
    const double product = core::load(invstd.data(), op.stat_dtype(), c) *
                           std::sqrt(core::load(variance.data(), op.stat_dtype(), c) + op.eps);
    if (std::abs(product - 1) > 1e-5) return true;
  }
  return false;
}

void Executable::Audit::find_plain() {
  const std::lock_guard lock(plan_.auditing_);
  if (!region_.plain || region_.plain->outdated()) {
    const Settings& settings = plan_.settings_;
    const Member& first = plan_.planned_.lowered.members[region_.first];
    const Shape& input = first.input;
    PlanOptions options;
    options.tf32 = settings.tf32;
    options.input_gradient = settings.input_gradient || first.first_parameter > 0;
    options.frozen_bn_gradients = settings.frozen_bn_gradients;
    options.overlap_weight_gradients = false;
    options.single_backward = true;
    region_.plain = std::make_shared<const Executable>(
        plan_.engine_, plan_.part(region_.first, region_.end),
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
    if (live_.forward != nullptr && !info.trainable())
      add_result(info.name, slot.dense, lowered.parameters[index], region_.first);
    if (live_.backward != nullptr && info.trainable() && (*live_.needed)[lowered.gradients[index]])
      add_result("grad." + info.name, slot.dense, lowered.gradients[index], region_.first);
  }
}

void Executable::Audit::add_result(const std::string& name, const TensorView& dense, TensorId tensor,
                                   std::size_t from_member) {
  if (const auto writer = last_writer(tensor, from_member))
    taps_.push_back({tensor, *writer, &results_.emplace_back(Result{name, dense}).live, bytes_of(dense)});
}

void Executable::Audit::prepare() {
  find_plain();
  copy_parameters();
  if (live_.backward != nullptr) return prepare_backward();
  const Lowered& lowered = plan_.planned_.lowered;
  const TensorId y = region_.end == lowered.members.size() ? lowered.y : lowered.members[region_.end].x;
  add_result("y", {nullptr, plan_.dtype(), plain_->output_shape_}, y, region_.first);
  const TensorId x = lowered.members[region_.first].x;
  if (const auto writer = last_writer(x, 0))
    taps_.push_back({x, *writer, &x_, lowered.program.tensor_bytes[x]});
}

void Executable::Audit::prepare_backward() {
  for (std::size_t i = 0; i < plan_.forward_.end; ++i) {
    if (in_region(i) && is_unrepeatable(plan_.planned_.instructions[i], live_.backward->saved)) return skip();
  }
  const Lowered& lowered = plan_.planned_.lowered;
  const TensorId x = lowered.members[region_.first].x, dy = lowered.members[region_.end - 1].dy;
  // It is saved, and so intact until the region's own instructions have read it.
  if (region_.first > 0) taps_.push_back({x, first_.value_or(0), &x_, lowered.program.tensor_bytes[x]});
  if (const auto writer = last_writer(dy, region_.end))
    taps_.push_back({dy, *writer, &dy_, lowered.program.tensor_bytes[dy]});
  const Member* before = region_.first > 0 ? &lowered.members[region_.first - 1] : nullptr;
  add_result("dx", {nullptr, plan_.dtype(), plain_->input_shape_},
             before != nullptr ? before->dy : lowered.dx, region_.first);
  if (plain_->planned_.lowered.dz != kNoTensor && (*live_.needed)[lowered.dz])
    add_result("dz", {nullptr, plan_.dtype(), plain_->output_shape_}, lowered.dz, region_.first);

  for (std::size_t i = 0; i < lowered.deciders.size(); ++i) {
    const std::size_t member = lowered.deciders[i].member;
    if (member >= region_.first && member < region_.end)
      decisions_.push_back(plan_.decisions(i, *live_.backward));
    const bool last_of_member = i + 1 == lowered.deciders.size() || lowered.deciders[i + 1].member != member;
    if (member + 1 == region_.first && last_of_member && before->dy_gated)
      dx_gate_ = plan_.decisions(i, *live_.backward);
  }
}

// What the region's last instruction writes is compared where it lies.
void Executable::Audit::take_taps(std::size_t instruction) {
  for (const Tap& tap : taps_) {
    if (tap.instruction != instruction) continue;
    void* const live = (*live_.addresses)[tap.tensor];
    if (instruction == last_) {
      *tap.copy = live;
      continue;
    }
    if (*tap.copy == nullptr) {
      Pieces pieces;
      for (const Tap& each : taps_) {
        if (each.instruction != last_) pieces.emplace_back(each.copy, each.bytes);
      }
      allocate(pieces);
    }
    device_.queue_copy(*tap.copy, live, tap.bytes, stream_);
  }
}

Executable::Audit::Pieces Executable::Audit::places_for(void* Result::*version) {
  Pieces pieces;
  for (Result& each : results_) pieces.emplace_back(&(each.*version), bytes_of(each.dense));
  return pieces;
}

void Executable::Audit::make_room_for_plain_runs() {
  const bool takes_views = region_.first == 0 || region_.end == plan_.planned_.lowered.members.size();
  saved_.bytes = plain_->saved_bytes();
  workspace_.bytes = plain_->workspace_bytes(takes_views ? Layouts::kAny : Layouts::kDense);
  Pieces pieces = places_for(&Result::plain);
  pieces.insert(pieces.end(), {{&saved_.data, saved_.bytes}, {&workspace_.data, workspace_.bytes}});
  const std::size_t output_bytes = element_count(plain_->output_shape_) * size_of(plan_.dtype());
  if (live_.backward != nullptr) pieces.emplace_back(&y_, output_bytes);
  if (live_.backward != nullptr && plain_->planned_.lowered.z != kNoTensor)
    pieces.emplace_back(&z_, output_bytes);
  allocate(pieces);
}

void Executable::Audit::run_plain(std::optional<std::uint64_t> jitter) {
  const Executable& plain = *plain_;
  const TensorView input{nullptr, plan_.dtype(), plain.input_shape_},
      output{nullptr, plan_.dtype(), plain.output_shape_};
  const bool forward = live_.forward != nullptr, takes_z = plain.planned_.lowered.z != kNoTensor;
  const bool whole_input = region_.first == 0,
             whole_output = region_.end == plan_.planned_.lowered.members.size();
  const auto place_of = [&](const std::string& name) -> TensorView {
    const auto result = std::ranges::find(results_, name, &Result::name);
    if (result == results_.end()) return {};
    return placed_at(result->dense, jitter ? result->jittered : result->plain);
  };

  std::vector<TensorView> parameters, gradients;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const ParameterInfo& info =
        plan_.parameters_[plan_.planned_.lowered.members[region_.first].first_parameter + i];
    const TensorView updated = place_of(info.name);
    if (updated.data != nullptr) device_.queue_copy(updated.data, parameters_[i], bytes_of(updated), stream_);
    parameters.push_back(
        updated.data != nullptr ? updated : info.view(parameters_[i], working_dtype(info, plan_.dtype())));
    gradients.push_back(place_of("grad." + info.name));
  }
  const TensorView x = !whole_input ? placed_at(input, x_) : forward ? live_.forward->x : live_.backward->x;
  const TensorView y = forward ? place_of("y") : placed_at(output, y_);
  TensorView z = forward && takes_z ? live_.forward->z : TensorView{};
  if (!forward && takes_z) {  // It reaches the gradients through the decisions alone.
    z = placed_at(output, z_);
    device_.fill(z.data, 0, bytes_of(output), stream_);
  }

  const Tracer shake = jittering(*plan_.engine_->platform.inspector, 2 * audit_unit(plan_.dtype()),
                                 jitter.value_or(0), false, stream_);
  const Tracer* const tracer = jitter ? &shake : nullptr;
  plain.forward({.x = x,
                 .z = z,
                 .y = y,
                 .parameters = parameters,
                 .saved = saved_,
                 .workspace = workspace_,
                 .stream = stream_},
                tracer);
  if (forward) return;
  for (std::size_t i = 0; i < decisions_.size(); ++i) {
    if (const auto& each = decisions_[i])
      plain.impose(i, jitter ? each->reversed : each->taken, saved_, stream_);
  }
  plain.backward({.x = x,
                  .y = y,
                  .dy = whole_output ? live_.backward->dy : placed_at(output, dy_),
                  .dx = place_of("dx"),
                  .dz = place_of("dz"),
                  .parameters = parameters,
                  .gradients = gradients,
                  .saved = saved_,
                  .workspace = workspace_,
                  .stream = stream_},
                 tracer);
}

double Executable::Audit::limit(const Result& result) const {
  return kAuditRoundings * audit_unit(plan_.dtype()) * std::sqrt(result.tally.expected_squares) +
         kNoiseFactor * result.noise;
}

// Returns the result that fails, if any. A NaN or Inf spreads differently in each schedule, and hides from
// nobody.
const Executable::Audit::Result* Executable::Audit::judge() {
  const auto compare = [&](const Result& result, const void* values, const std::uint8_t* gate) {
    const std::int64_t count = element_count(result.dense.shape);
    core::Tally tally = comparator_.compare({values, result.plain, result.dense.dtype, count, gate});
    active_ =
        active_ && tally.count == static_cast<double>(count) && tally.worst_ratio < core::Tally::kFarOff;
    return tally;
  };
  const auto gate_of = [&](const Result& result) {
    return static_cast<const std::uint8_t*>(dx_gate_ && result.name == "dx" ? dx_gate_->taken.data()
                                                                            : nullptr);
  };
  const auto share = [&](const Result& result) {
    return result.tally.difference_squares == 0 ? 0
                                                : std::sqrt(result.tally.difference_squares) / limit(result);
  };
  const auto worst = [&]() -> const Result& { return *std::ranges::max_element(results_, {}, share); };

  make_room_for_plain_runs();
  run_plain(std::nullopt);
  for (Result& each : results_) each.tally = compare(each, each.live, gate_of(each));
  for (std::uint64_t run = 0; run < kJitteredRuns && active_ && share(worst()) > 1; ++run) {
    if (run == 0) allocate(places_for(&Result::jittered));
    run_plain(run);
    for (Result& each : results_)
      each.noise = std::max(each.noise, std::sqrt(compare(each, each.jittered, nullptr).difference_squares));
  }
  plan_.engine_->checker.count_region(active_ ? std::optional(share(worst())) : std::nullopt);
  return active_ && share(worst()) > 1 ? &worst() : nullptr;
}

Mismatch Executable::Audit::describe(const Result& result) const {
  const core::Tally& tally = result.tally;
  Shape index;
  for (std::size_t axis = 0; axis < result.dense.shape.size(); ++axis) {
    const Shape& shape = result.dense.shape;
    const std::int64_t stride =
        result.dense.strides.empty()
            ? element_count({shape.begin() + static_cast<std::ptrdiff_t>(axis) + 1, shape.end()})
            : result.dense.strides[axis];
    index.push_back(tally.worst_index / std::max<std::int64_t>(stride, 1) % shape[axis]);
  }
  const PlanReport& report = plan_.report();
  const auto schedule = std::ranges::find(report.schedules, region_.path, &ScheduleReport::layer);
  return {region_.path.empty() ? "block" : region_.path,
          live_.forward != nullptr ? "whole forward pass" : "whole backward pass",
          result.name,
          index,
          report.backend,
          schedule->schedule,
          tally.worst_value,
          "the plain schedule",
          tally.worst_expected.value,
          limit(result) / std::sqrt(tally.count),
          tally.relative_error()};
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
