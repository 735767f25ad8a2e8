#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/layer_spec.hpp"
#include "core/numeric.hpp"
#include "core/text.hpp"
#include "layer_inputs.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse {
namespace {

using core::text;
using Errors = std::map<std::string, double>;

// The norm of the difference over the oracle's norm, or over 1 where that is zero. Infinite if a value is not
// finite on one side only, or is a NaN or an infinity that the oracle contradicts.
double relative_error(const HostTensor& result, const HostTensor& oracle) {
  double difference = 0, size = 0;
  const std::int64_t count = element_count(oracle.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    const double value = core::load(result.bytes.data(), result.dtype, i);
    const double right = core::load(oracle.bytes.data(), oracle.dtype, i);
    if (core::is_finite(value) && core::is_finite(right)) {
      difference += (value - right) * (value - right);
      size += right * right;
    } else if (value != right && (core::is_finite(value) || !std::isnan(right))) {
      return std::numeric_limits<double>::infinity();
    }
  }
  return std::sqrt(size > 0 ? difference / size : difference);
}

struct Sizes {
  std::int64_t longest_sum = 1;
  // Elements of the smallest activation that a ReLU or a max pool decides on after rounding. Zero if none.
  std::int64_t smallest_gated = 0;
  bool convolves = false;
};

Sizes measure(const Spec& spec) {
  Sizes sizes;
  const auto gated = [&](const Shape& shape) {
    const std::int64_t count = element_count(shape);
    if (sizes.smallest_gated == 0 || count < sizes.smallest_gated) sizes.smallest_gated = count;
  };
  Shape shape = core::input_shape(spec.layer.spec(), spec.input);
  sizes.longest_sum = shape[0] * shape[1] * shape[2];
  bool rounded = false;
  for (const core::PlacedLayer& placed : core::flatten(spec.layer.spec())) {
    const core::LayerSpec& layer = *placed.spec;
    Shape inner = shape;
    for (const core::Unit& unit : layer.units) {
      inner = core::place(unit.conv, inner, placed.path).output().input_shape();
      if (layer.relu) gated(inner);
    }
    shape = core::output_shape(layer, shape);
    if (layer.kind == core::LayerKind::kMaxPool && rounded) gated(shape);
    rounded = rounded || layer.kind != core::LayerKind::kMaxPool;
  }
  for (const ParameterInfo& parameter : spec.layer.parameters()) {
    sizes.longest_sum = std::max(sizes.longest_sum, parameter.fan_in);
    sizes.convolves = sizes.convolves || parameter.follows_activations();
  }
  return sizes;
}

// A layer's results in f64, and how far from them a right computation in the spec's type may be.
class Oracle {
 public:
  // `inputs` are already rounded to the spec's type, and outlive this.
  Oracle(const Spec& spec, const TensorFile& inputs)
      : cpu_({.backend = BackendChoice::kReference, .tune = false, .cache_directory = ""}),
        spec_(spec),
        inputs_(inputs),
        sizes_(measure(spec)),
        right_(run_in(DType::kF64)) {}

  std::vector<TensorError> judge(const TensorFile& results, bool tf32_allowed) {
    const bool tf32 = tf32_allowed && spec_.input.dtype == DType::kF32 && sizes_.convolves;
    const DType precision = tf32 ? DType::kF16 : spec_.input.dtype;
    std::vector<TensorError> verdicts;
    for (const auto& [name, right] : right_.tensors) {
      const double error = relative_error(results.tensors.at(name), right);
      const double plain = tf32 ? plain_tf32_error(name) : plain_errors(precision).at(name);
      const double allowed = limit(name, plain, precision);
      verdicts.push_back({name, error, plain, allowed, error <= allowed});
    }
    return verdicts;
  }

 private:
  // The plain run shows what rounding does to this layer on these inputs, unless it overflows. It can be
  // lucky, so there is also room for a few roundings, and for f32 sums in another order. A value that rounds
  // to the other side of a ReLU changes one of about count / 2 terms of a gradient. A few may do so here
  // though none did in the plain run, and the coarser the type, the more their number varies.
  double limit(const std::string& name, double plain_error, DType precision) const {
    const double rounding =
        4 * core::unit_roundoff(precision) + std::sqrt(sizes_.longest_sum) * core::unit_roundoff(DType::kF32);
    const bool gradient = name == "dx" || name == "dz" || name.starts_with("grad.");
    const double flips = core::is_16_bit(precision) ? 32 : 8;
    const auto count = static_cast<double>(sizes_.smallest_gated);
    return (core::is_finite(plain_error) ? 4 * plain_error : 0) + rounding +
           (gradient && count > 0 ? std::sqrt(2 * flips / count) : 0);
  }

  // f16 has TF32's mantissa but not its range. Where it does worse than bf16, which has the range and three
  // bits less, it has overflowed or underflowed.
  double plain_tf32_error(const std::string& name) {
    const double half = plain_errors(DType::kF16).at(name), brain = plain_errors(DType::kBF16).at(name);
    return half <= brain ? half : brain / 8;
  }

  const Errors& plain_errors(DType dtype) {
    Errors& errors = plain_errors_[dtype];
    if (errors.empty()) {
      const TensorFile plain = run_in(dtype);
      for (const auto& [name, right] : right_.tensors)
        errors[name] = relative_error(plain.tensors.at(name), right);
    }
    return errors;
  }

  TensorFile run_in(DType dtype) const {
    Spec spec = spec_;
    spec.input.dtype = dtype;
    spec.tf32 = false;
    return run_layer(cpu_, spec, inputs_);
  }

  Context cpu_;
  Spec spec_;
  const TensorFile& inputs_;
  Sizes sizes_;
  TensorFile right_;
  std::map<DType, Errors> plain_errors_;
};

std::vector<Context> make_contexts(const LayerCheckOptions& options) {
  const auto make = [&](BackendChoice backend) {
    ContextOptions chosen = options.context;
    chosen.backend = backend;
    chosen.on_mismatch = OnMismatch::kLog;
    return Context(chosen);
  };
  if (options.backends.empty()) {
    const Context automatic = make(BackendChoice::kAuto);
    if (!automatic.on_gpu()) return {automatic};
    return {make(BackendChoice::kLegacy), make(BackendChoice::kGraph)};
  }
  std::vector<Context> contexts;
  contexts.reserve(options.backends.size());
  for (const BackendChoice backend : options.backends) contexts.push_back(make(backend));
  return contexts;
}

std::string table(const std::vector<TensorError>& tensors) {
  int width = 0;
  for (const TensorError& row : tensors) width = std::max(width, static_cast<int>(row.tensor.size()));
  const auto line = [&](const auto& name, const auto& error, const auto& plain, const auto& limit) {
    return text("  ", std::left, std::setw(std::max(width, 6)), name, std::right, std::scientific,
                std::setprecision(2), std::setw(11), error, std::setw(11), plain, std::setw(11), limit);
  };
  std::string out = line("tensor", "error", "plain", "limit") + "\n";
  for (const TensorError& row : tensors) {
    out += line(row.tensor, row.error, row.plain_error, row.limit) + (row.passed ? "\n" : "  WRONG\n");
  }
  return out;
}

}  // namespace

LayerCheck check_layer(const Spec& spec, const TensorFile& inputs, const LayerCheckOptions& options) {
  core::require(spec.input.dtype != DType::kF64,
                "A check compares with f64, so the spec's dtype must be f16, bf16 or f32.");
  const TensorFile rounded = api::layer_inputs(spec, inputs);
  const std::vector<Context> contexts = make_contexts(options);
  Oracle oracle(spec, rounded);
  LayerCheck check{.spec = to_string(spec), .passed = true};
  for (const Context& context : contexts) {
    const TensorFile results = run_layer(context, spec, rounded, /*check=*/true);
    BackendCheck one{.backend = context.backend(),
                     .device = context.device_description(),
                     .ops = context.check_summary(),
                     .tensors = oracle.judge(results, context.on_gpu() && spec.tf32 && options.context.tf32)};
    one.passed = one.ops.mismatches == 0 && std::ranges::all_of(one.tensors, &TensorError::passed);
    check.passed = check.passed && one.passed;
    check.backends.push_back(std::move(one));
  }
  return check;
}

std::ostream& operator<<(std::ostream& out, const LayerCheck& check) {
  out << check.spec << "\n";
  for (const BackendCheck& one : check.backends) {
    const std::string ops = text(one.ops);
    out << "\n" << to_string(one.backend) << " on " << one.device << "\n";
    out << ops << (ops.ends_with('\n') ? "" : "\n");
    out << "The whole layer against f64, as relative norms:\n" << table(one.tensors);
    out << to_string(one.backend) << (one.passed ? " passed.\n" : " FAILED.\n");
  }
  return out;
}

std::string to_json(const LayerCheck& check) {
  using Json = nlohmann::ordered_json;
  Json backends = Json::array();
  for (const BackendCheck& one : check.backends) {
    Json tensors = Json::array();
    for (const TensorError& row : one.tensors) {
      tensors.push_back({{"tensor", row.tensor},
                         {"error", row.error},
                         {"plain_error", row.plain_error},
                         {"limit", row.limit},
                         {"passed", row.passed}});
    }
    backends.push_back({{"backend", to_string(one.backend)},
                        {"device", one.device},
                        {"passed", one.passed},
                        {"ops", Json::parse(to_json(one.ops))},
                        {"tensors", tensors}});
  }
  const Json all{{"spec", check.spec}, {"passed", check.passed}, {"backends", backends}};
  return all.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace twinfuse
