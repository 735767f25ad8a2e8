#include "api/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/layer_spec.hpp"
#include "core/numeric.hpp"
#include "layer_inputs.hpp"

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

// Changes each value by up to `share` of itself, and rounds it again.
void jitter(HostTensor& tensor, double share, std::uint64_t& counter) {
  const std::int64_t count = element_count(tensor.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    const double factor = 1 + share * (2 * core::uniform(core::mix(counter++)) - 1);
    core::store(tensor.bytes.data(), tensor.dtype, i,
                factor * core::load(tensor.bytes.data(), tensor.dtype, i));
  }
}

}  // namespace

Oracle::Oracle(const Spec& spec, const TensorFile& inputs)
    : cpu_({.backend = BackendChoice::kReference, .tune = false, .cache_directory = ""}),
      spec_(spec),
      inputs_(inputs),
      sizes_(measure(spec)),
      right_(run_in(DType::kF64, inputs)) {}

Oracle::Sizes Oracle::measure(const Spec& spec) {
  Sizes sizes;
  const auto gated = [&](const Shape& shape) {
    const std::int64_t count = element_count(shape);
    if (sizes.smallest_gated == 0 || count < sizes.smallest_gated) sizes.smallest_gated = count;
  };
  const auto summed = [&](std::int64_t terms) { sizes.longest_sum = std::max(sizes.longest_sum, terms); };
  Shape shape = core::input_shape(spec.layer.spec(), spec.input);
  summed(shape[0] * shape[1] * shape[2]);
  bool rounded = false;
  for (const core::PlacedLayer& placed : core::flatten(spec.layer.spec())) {
    const core::LayerSpec& layer = *placed.spec;
    Shape inner = shape;
    for (const core::Unit& unit : layer.units) {
      inner = core::place(unit.conv, inner, placed.path).output().input_shape();
      if (layer.relu) gated(inner);
    }
    shape = core::output_shape(layer, shape);
    summed(shape[0] * shape[1] * shape[2]);
    if (layer.kind == core::LayerKind::kLayerNorm) summed(shape[3]);
    if (layer.relu || (layer.kind == core::LayerKind::kMaxPool && rounded)) gated(shape);
    rounded = rounded || layer.kind != core::LayerKind::kMaxPool;
  }
  for (const ParameterInfo& parameter : spec.layer.parameters()) {
    summed(parameter.fan_in);
    sizes.convolves = sizes.convolves || parameter.follows_activations();
  }
  return sizes;
}

double Oracle::distance(const std::string& name, const HostTensor& one, const HostTensor& other) const {
  return difference(one, other) / norm_or_one(right_.tensors.at(name));
}

// The plain error is the largest of several runs. More runs can only raise the limit, so they stop as soon
// as the result is within it: for most results, after the first.
std::vector<TensorError> Oracle::judge(const TensorFile& results, bool tf32_allowed) {
  const bool tf32 = tf32_allowed && spec_.input.dtype == DType::kF32 && sizes_.convolves;
  const DType precision = tf32 ? DType::kF16 : spec_.input.dtype;
  std::vector<TensorError> verdicts;
  for (const auto& [name, result] : results.tensors) {
    TensorError row{name, distance(name, result, right_.tensors.at(name))};
    const std::size_t runs = core::is_finite(row.error) ? run_budget(result) : 1;
    for (std::size_t run = 0; run < runs && !row.passed; ++run) {
      const double plain = plain_errors(precision, run).at(name);
      const bool larger = !core::is_finite(row.plain_error) || plain > row.plain_error;
      if (run == 0 || (core::is_finite(plain) && larger)) row.plain_error = plain;
      row.limit = limit(name, row.plain_error, precision);
      row.passed = row.error <= row.limit;
    }
    verdicts.push_back(std::move(row));
  }
  return verdicts;
}

// The error of a few values, or of a layer with a few in each channel, is a matter of luck: one run says
// little about the next. Many values average that out, and there each run takes long.
std::size_t Oracle::run_budget(const HostTensor& result) const {
  const bool steady =
      element_count(result.shape) >= 32 && element_count(inputs_.tensors.at("x").shape) >= 1 << 18;
  return steady ? kFewRuns : kManyRuns;
}

// A plain run shows what rounding does to this layer on these inputs, unless it overflows. There is also
// room for a few roundings, and for f32 sums in another order. A value that rounds to the other side of a
// ReLU changes one of about count / 2 terms of a gradient. A few may do so here though none did in a plain
// run, and the coarser the type, the more their number varies.
double Oracle::limit(const std::string& name, double plain_error, DType precision) const {
  const double rounding =
      4 * core::unit_roundoff(precision) + std::sqrt(sizes_.longest_sum) * core::unit_roundoff(DType::kF32);
  const bool gradient = name == "dx" || name == "dz" || name.starts_with(kGradientPrefix);
  const double flips = core::is_16_bit(precision) ? 32 : 8;
  const auto count = static_cast<double>(sizes_.smallest_gated);
  return (core::is_finite(plain_error) ? kPlainFactor * plain_error : 0) + rounding +
         (gradient && count > 0 ? std::sqrt(2 * flips / count) : 0);
}

const Oracle::Errors& Oracle::plain_errors(DType precision, std::size_t run) {
  std::vector<Errors>& runs = plain_runs_[precision];
  if (runs.empty()) runs.push_back(errors_of_plain_run(precision, inputs_, right_));
  while (runs.size() <= run) runs.push_back(perturbed_errors(precision, runs.size()));
  return runs[run];
}

Oracle::Errors Oracle::perturbed_errors(DType precision, std::size_t run) const {
  const double rounding = core::unit_roundoff(precision), single = core::unit_roundoff(DType::kF32);
  const std::vector<ParameterInfo> parameters = spec_.layer.parameters();
  std::uint64_t counter = core::mix(run);
  TensorFile inputs = inputs_;
  const auto shake = [&](const std::string& name, double share) {
    if (inputs.tensors.contains(name)) jitter(inputs.tensors.at(name), share, counter);
  };
  // A neighbouring problem, in which every rounding falls anew. f64 solves that one too.
  shake("x", 2 * rounding);
  for (const ParameterInfo& each : parameters) {
    if (each.follows_activations()) shake(each.name, 2 * rounding);
  }
  const TensorFile right = run_in(DType::kF64, inputs);
  // What f64 does not see stands for roundings that a backend may make and the CPU does not: of a scale or
  // bias to the type, and of a sum's terms. Where terms cancel, this measures by their size, not the sum's.
  for (const ParameterInfo& each : parameters) {
    if (!each.follows_activations()) shake(each.name, rounding);
  }
  shake("x", 2 * single);
  shake("z", 2 * rounding);
  shake("dy", 2 * rounding + std::sqrt(sizes_.longest_sum) * single / kPlainFactor);
  return errors_of_plain_run(precision, inputs, right);
}

Oracle::Errors Oracle::errors_of_plain_run(DType precision, const TensorFile& inputs,
                                           const TensorFile& right) const {
  const auto errors_in = [&](DType dtype) {
    Errors errors;
    for (const auto& [name, result] : run_in(dtype, inputs).tensors) {
      errors[name] = distance(name, result, right.tensors.at(name));
    }
    return errors;
  };
  Errors errors = errors_in(precision);
  if (precision == spec_.input.dtype) return errors;
  // f16 has TF32's mantissa but not its range. Where it does worse than bf16, which has the range and three
  // bits less, it has overflowed or underflowed.
  for (const auto& [name, coarse] : errors_in(DType::kBF16)) {
    if (errors.at(name) > coarse) errors.at(name) = coarse / 8;
  }
  return errors;
}

TensorFile Oracle::run_in(DType dtype, const TensorFile& inputs) const {
  Spec spec = spec_;
  spec.input.dtype = dtype;
  spec.tf32 = false;
  return run_layer(cpu_, spec, inputs);
}

}  // namespace twinfuse::api
