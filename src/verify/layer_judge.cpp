#include "verify/layer_judge.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/numeric.hpp"
#include "network/shapes.hpp"
#include "verify/layer_inputs.hpp"

namespace twinfuse::api {
namespace {

constexpr double kPlainFactor = 4;
constexpr std::size_t kManyRuns = 64, kFewRuns = 3;

// The norm of the difference. Infinite if a value is not finite on one side only, or is a NaN or an infinity
// that `right` contradicts.
double difference(const HostTensor& result, const HostTensor& right) {
  double sum = 0;
  const std::int64_t count = element_count(right.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    const double value = core::load(result.bytes.data(), result.dtype, i);
    const double wanted = core::load(right.bytes.data(), right.dtype, i);
    if (core::is_finite(value) && core::is_finite(wanted)) {
      sum += (value - wanted) * (value - wanted);
    } else if (value != wanted && (core::is_finite(value) || !std::isnan(wanted))) {
      return std::numeric_limits<double>::infinity();
    }
  }
  return std::sqrt(sum);
}

bool same_bytes(const Buffer& one, const Buffer& other) {
  return one.bytes() == 0 || std::memcmp(one.data(), other.data(), one.bytes()) == 0;
}

// Of the finite values, or 1 where that is zero.
double norm_or_one(const HostTensor& tensor) {
  double sum = 0;
  const std::int64_t count = element_count(tensor.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    const double value = core::load(tensor.bytes.data(), tensor.dtype, i);
    if (core::is_finite(value)) sum += value * value;
  }
  return sum > 0 ? std::sqrt(sum) : 1;
}

}  // namespace

LayerJudge::LayerJudge(const Spec& spec, const TensorFile& inputs)
    : runs_(spec),
      spec_(spec),
      inputs_(inputs),
      sizes_(measure(spec)),
      right_(runs_.run(DType::kF64, inputs, {})) {}

LayerJudge::Sizes LayerJudge::measure(const Spec& spec) {
  Sizes sizes;
  const auto gated = [&](const Shape& shape) {
    const std::int64_t count = element_count(shape);
    if (sizes.smallest_gated == 0 || count < sizes.smallest_gated) sizes.smallest_gated = count;
  };
  const auto summed = [&](std::int64_t terms) { sizes.longest_sum = std::max(sizes.longest_sum, terms); };
  const core::Network& network = spec.layer.network();
  const std::vector<Shape> shapes = core::shapes(network, core::input_shape(network, spec.input));
  bool rounded = false;
  for (core::NodeId node = 0; node <= network.last(); ++node) {
    const Shape& shape = shapes[node];
    const bool pools = network.as<core::PoolMax>(node) != nullptr;
    summed(shape[0] * shape[1] * shape[2]);
    if (network.as<core::LayerNormalize>(node) != nullptr) summed(shape[3]);
    const core::Activate* const activation = network.as<core::Activate>(node);
    if ((activation != nullptr && activation->stage.kinks().count > 0) || (pools && rounded)) gated(shape);
    rounded = rounded || (!pools && node != core::Network::kInput);
  }
  for (const ParameterInfo& parameter : spec.layer.parameters()) {
    summed(parameter.fan_in);
    sizes.convolves = sizes.convolves || parameter.follows_activations();
  }
  return sizes;
}

double LayerJudge::distance(const std::string& name, const HostTensor& one, const HostTensor& other) const {
  return difference(one, other) / norm_or_one(right_.tensors.at(name));
}

DType LayerJudge::precision(bool tf32_allowed) const {
  return tf32_allowed && spec_.input.dtype == DType::kF32 && sizes_.convolves ? DType::kF16
                                                                              : spec_.input.dtype;
}

// A few roundings, and f32 sums in another order.
double LayerJudge::rounding(DType precision) const {
  return 4 * core::unit_roundoff(precision) +
         std::sqrt(sizes_.longest_sum) * core::unit_roundoff(DType::kF32);
}

BackendCheck LayerJudge::judge(const Context& context, bool compare_ops, bool tf32_allowed) {
  BackendCheck check{.backend = context.backend(), .device = context.device_description()};
  const Plan plan = plan_spec(context, spec_);
  TestedDecisions tested;
  const auto take_decisions = [&](const BackwardArgs& args) { tested = runs_.download(context, plan, args); };
  check.results =
      run_plan(context, plan, spec_, inputs_, {.check = compare_ops, .before_backward = take_decisions});

  const bool one_api = check.backend == BackendChoice::kLegacy || check.backend == BackendChoice::kGraph;
  Standard standard{precision(tf32_allowed), one_api && spec_.input.dtype == DType::kF16,
                    plan.impl().residue()};
  const auto reconciled = [&](const LayerDecisions& decisions) {
    return runs_.reconcile(decisions, inputs_, standard.precision,
                           {.share = rounding(standard.precision) / 2, .residue = standard.residue});
  };
  if (!tested.taken.empty()) standard.decisions = reconciled(tested.taken);
  standard.right = tested.taken.empty() ? right_ : runs_.run(DType::kF64, inputs_, standard.decisions);
  // A kernel that recomputes a ReLU keeps its decisions to itself, and f32's rounding leaves a rare one in
  // doubt.
  std::optional<TensorFile> reversed;
  const auto doubt = [&](const std::string& name) {
    if (std::ranges::equal(tested.taken, tested.reversed, same_bytes)) return 0.0;
    if (!reversed) reversed = runs_.run(DType::kF64, inputs_, reconciled(tested.reversed));
    return distance(name, reversed->tensors.at(name), standard.right.tensors.at(name));
  };
  check.tensors = judge(check.results, standard, doubt);
  return check;
}

// A value that rounds to the other side of a ReLU changes one of about count / 2 terms of a gradient. A few
// may do so here though none did in a plain run, and the coarser the type, the more their number varies.
std::vector<TensorError> LayerJudge::judge(const TensorFile& results, bool tf32_allowed) {
  Standard standard{.precision = precision(tf32_allowed), .right = right_};
  const double flips = core::is_16_bit(standard.precision) ? 32 : 8;
  return judge(results, standard, [&](const std::string& name) {
    const bool gradient = name == "dx" || name == "dz" || name.starts_with(kGradientPrefix);
    return gradient && sizes_.smallest_gated > 0
               ? std::sqrt(2 * flips / static_cast<double>(sizes_.smallest_gated))
               : 0;
  });
}

// A plain run shows what rounding does to this layer on these inputs, unless it overflows. The plain error is
// the largest of several runs. More runs can only raise the limit, so they stop as soon as the result is
// within it: for most results, after the first.
std::vector<TensorError> LayerJudge::judge(const TensorFile& results, Standard& standard,
                                           const std::function<double(const std::string&)>& allowance) {
  std::vector<TensorError> verdicts;
  for (const auto& [name, result] : results.tensors) {
    TensorError row{name, distance(name, result, standard.right.tensors.at(name))};
    const std::size_t runs = core::is_finite(row.error) ? run_budget(result) : 1;
    for (std::size_t run = 0; run < runs && !row.passed; ++run) {
      const double plain = plain_errors(standard, run).at(name);
      const bool larger = !core::is_finite(row.plain_error) || plain > row.plain_error;
      if (run == 0 || (core::is_finite(plain) && larger)) row.plain_error = plain;
      row.limit = (core::is_finite(row.plain_error) ? kPlainFactor * row.plain_error : 0) +
                  rounding(standard.precision);
      if (!(row.error <= row.limit)) row.limit += allowance(name);
      row.passed = row.error <= row.limit;
    }
    verdicts.push_back(std::move(row));
  }
  return verdicts;
}

// The error of a few values, or of a layer with a few in each channel, is a matter of luck: one run says
// little about the next. Many values average that out, and there each run takes long.
std::size_t LayerJudge::run_budget(const HostTensor& result) const {
  const bool steady =
      element_count(result.shape) >= 32 && element_count(inputs_.tensors.at("x").shape) >= 1 << 18;
  return steady ? kFewRuns : kManyRuns;
}

const LayerJudge::Errors& LayerJudge::plain_errors(Standard& standard, std::size_t run) {
  std::vector<Errors>& runs = standard.plain_runs;
  if (runs.empty()) runs.push_back(errors_of_plain_run(standard, inputs_, standard.right, {}));
  while (runs.size() <= run) runs.push_back(perturbed_errors(standard, runs.size()));
  return runs[run];
}

LayerJudge::Errors LayerJudge::perturbed_errors(const Standard& standard, std::size_t run) {
  const double rounding = core::unit_roundoff(standard.precision), single = core::unit_roundoff(DType::kF32);
  const std::vector<ParameterInfo> parameters = spec_.layer.parameters();
  std::uint64_t seed = core::mix(run);
  TensorFile inputs = inputs_;
  const auto shake = [&](const std::string& name, double share) {
    if (!inputs.tensors.contains(name)) return;
    HostTensor& tensor = inputs.tensors.at(name);
    const core::Jitter jitter{tensor.bytes.data(), tensor.dtype, element_count(tensor.shape), share, ++seed,
                              run % 2 == 0};
    for (std::int64_t i = 0; i < jitter.count(); ++i) jitter.apply(i);
  };
  // A neighbouring problem, in which every rounding falls anew. f64 solves that one too.
  shake("x", 2 * rounding);
  for (const ParameterInfo& each : parameters) {
    if (each.follows_activations()) shake(each.name, 2 * rounding);
  }
  const TensorFile right = runs_.run(DType::kF64, inputs, standard.decisions);
  // What f64 does not see stands for roundings that a backend may make and the CPU does not: of a scale or
  // bias to the type, and of a sum's terms. Where terms cancel, this measures by their size, not the sum's.
  for (const ParameterInfo& each : parameters) {
    if (!each.follows_activations()) shake(each.name, rounding);
  }
  shake("x", 2 * single);
  for (const core::Terminal& terminal : core::terminals(spec_.layer.network())) {
    if (terminal.is_output()) {
      shake(terminal.gradient_name, 2 * rounding + std::sqrt(sizes_.longest_sum) * single / kPlainFactor);
    } else if (terminal.role != core::Terminal::Role::kX) {
      shake(terminal.name, 2 * rounding);
    }
  }
  return errors_of_plain_run(
      standard, inputs, right,
      runs_.jitter({standard.cudnn_forms ? rounding : 0, true, standard.residue}, run));
}

LayerJudge::Errors LayerJudge::errors_of_plain_run(const Standard& standard, const TensorFile& inputs,
                                                   const TensorFile& right,
                                                   const layers::Executable::Tracer& tracer) {
  const auto errors_in = [&](DType dtype) {
    Errors errors;
    for (const auto& [name, result] : runs_.run(dtype, inputs, standard.decisions, tracer).tensors) {
      errors[name] = distance(name, result, right.tensors.at(name));
    }
    return errors;
  };
  Errors errors = errors_in(standard.precision);
  if (standard.precision == spec_.input.dtype) return errors;
  // f16 has TF32's mantissa but not its range. Where it does worse than bf16, which has the range and three
  // bits less, it has overflowed or underflowed.
  for (const auto& [name, coarse] : errors_in(DType::kBF16)) {
    if (errors.at(name) > coarse) errors.at(name) = coarse / 8;
  }
  return errors;
}

}  // namespace twinfuse::api
