// Executable::Audit: it runs the region's plain schedule, and judges the live results by that.
#include <algorithm>

#include "runtime/audit.hpp"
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

}  // namespace

Executable::Audit::Pieces Executable::Audit::places_for(void* Result::*version) {
  Pieces pieces;
  for (Result& each : results_) pieces.emplace_back(&(each.*version), bytes_of(each.dense));
  return pieces;
}

void Executable::Audit::make_room_for_plain_runs() {
  saved_.bytes = plain_->saved_bytes();
  workspace_.bytes = plain_->workspace_bytes(takes_views_ ? Layouts::kAny : Layouts::kDense);
  Pieces pieces = places_for(&Result::plain);
  pieces.insert(pieces.end(), {{&saved_.data, saved_.bytes}, {&workspace_.data, workspace_.bytes}});
  for (const auto* names : {&zeros_, &unused_}) {
    for (const std::string& name : *names) {
      TensorView& view = given_[name] = plain_->dense_view(name);
      pieces.emplace_back(&view.data, bytes_of(view));
    }
  }
  allocate(pieces);
  for (const std::string& name : zeros_) device_.fill(given_[name].data, 0, bytes_of(given_[name]), stream_);
}

void Executable::Audit::make_room_for_jittered_runs() {
  Pieces pieces = places_for(&Result::jittered);
  for (auto& [name, view] : jittered_gradients_) pieces.emplace_back(&view.data, bytes_of(view));
  allocate(pieces);
}

// A bias's gradient can be a sum of the incoming gradient with no op in between. Where its terms cancel, only
// this shows what their order does.
TensorView Executable::Audit::jittered_gradient(const std::string& name, std::uint64_t run) {
  const TensorView& copy = jittered_gradients_.at(name);
  device_.convert(conversion(given_.at(name), copy), stream_);
  plan_.engine_->platform.inspector->apply(core::Jitter{copy.data, copy.dtype, element_count(copy.shape),
                                                        2 * audit_unit(copy.dtype), ~run, run % 2 == 0},
                                           stream_);
  return copy;
}

void Executable::Audit::run_plain(std::optional<std::uint64_t> jitter) {
  const Executable& plain = *plain_;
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
    gradients.push_back(place_of(core::kGradientPrefix + info.name));
  }
  const core::TerminalViews views(plain.terminals_, [&](const std::string& name) {
    if (jitter && jittered_gradients_.contains(name)) return jittered_gradient(name, *jitter);
    return given_.contains(name) ? given_.at(name) : place_of(name);
  });
  const auto complete = [&](auto args) {
    args.parameters = parameters;
    args.saved = saved_;
    args.workspace = workspace_;
    args.stream = stream_;
    return args;
  };
  const Tracer shake = jittering(
      *plan_.engine_->platform.inspector,
      {.share = 2 * audit_unit(plan_.dtype()), .residue = plan_.residue(region_.first, region_.end)},
      jitter.value_or(0), stream_);
  const Tracer* const tracer = jitter ? &shake : nullptr;
  plain.forward(complete(views.forward()), tracer);
  if (live_.forward != nullptr) return;
  for (std::size_t i = 0; i < decisions_.size(); ++i) {
    if (const auto& each = decisions_[i])
      plain.impose(i, jitter ? each->reversed : each->taken, saved_, stream_);
  }
  BackwardArgs args = complete(views.backward());
  args.gradients = gradients;
  plain.backward(args, tracer);
}

double Executable::Audit::limit(const Result& result) const {
  return kAuditRoundings * audit_unit(plan_.dtype()) * std::sqrt(result.tally.expected_squares) +
         kNoiseFactor * result.noise + audit_unit(plan_.dtype()) * result.spread;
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
  const auto gate_of = [](const Result& result) {
    return static_cast<const std::uint8_t*>(result.gate ? result.gate->taken.data() : nullptr);
  };
  const auto share = [&](const Result& result) {
    return result.tally.difference_squares == 0 ? 0
                                                : std::sqrt(result.tally.difference_squares) / limit(result);
  };
  const auto worst = [&]() -> const Result& { return *std::ranges::max_element(results_, {}, share); };

  make_room_for_plain_runs();
  run_plain(std::nullopt);
  for (Result& each : results_) each.tally = compare(each, each.live, gate_of(each));
  // A mean may be zero, and the roundings of its terms still move it. Its variances follow it.
  for (auto each = results_.begin(); each != results_.end(); ++each) {
    if (!each->is_mean || std::next(each) == results_.end()) continue;
    const core::Tally& variances = std::next(each)->tally;
    each->spread = std::pow(variances.count * variances.expected_squares, 0.25);
  }
  for (std::uint64_t run = 0; run < kJitteredRuns && active_ && share(worst()) > 1; ++run) {
    if (run == 0) make_room_for_jittered_runs();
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
  const std::string label = plan_.network_.label(plan_.network_.blocks()[region_.first]);
  const auto schedule = std::ranges::find(report.schedules, label, &ScheduleReport::layer);
  return {label.empty() ? "block" : label,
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

}  // namespace twinfuse::layers
