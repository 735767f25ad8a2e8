#include "verify/plain_runs.hpp"

#include <algorithm>

#include "verify/layer_inputs.hpp"

namespace twinfuse::api {
namespace {

using core::Port;
using layers::Executable;

Spec in_type(Spec spec, DType dtype) {
  spec.input.dtype = dtype;
  spec.tf32 = false;
  return spec;
}

std::vector<double> widened(const void* data, DType dtype, std::int64_t count) {
  std::vector<double> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = core::load(data, dtype, i);
  return values;
}

// Of an op that has just run: its output before the ReLU.
std::vector<double> before_relu(const compat::Platform& platform, core::Op op, core::Args args) {
  op.epilogue.activation = {};
  const std::int64_t count =
      element_count((op.is_convolution() ? op.shape.output() : op.shape).input_shape());
  const Buffer y = platform.device->allocate(count * size_of(op.dtype));
  args[Port::kY] = y.data();
  args[Port::kMask] = nullptr;
  platform.backends.front()->offer(op, false).candidates.front().build().plan->run(args, nullptr, nullptr);
  return widened(y.data(), op.dtype, count);
}

// Rounding moves a value that lies exactly on a kink only if an earlier activation is in doubt there, or a
// batch norm leaves a residue, as `nudged` shows.
void adopt_sides(const core::Kinks& kinks, const std::vector<double>& values,
                 const std::vector<double>& nudged, double margin, const std::uint8_t* tested,
                 std::uint8_t* own) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double distance = kinks.distance(values[i]);
    if (distance != 0 ? distance <= margin : nudged[i] != values[i])
      own[i / 8] ^= (own[i / 8] ^ tested[i / 8]) & 1U << i % 8;
  }
}

// Moves the f64 results whose inputs are within `margin` of a kink, as they move where a run decides the
// other way.
void nudge(const core::Kinks& kinks, const std::vector<double>& inputs, double margin, double* results) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const double distance = kinks.distance(inputs[i]); distance != 0 && distance <= margin)
      results[i] += 1e-6 * margin;
  }
}

void adopt_maxima(const core::Geometry& g, const std::vector<double>& x, double margin,
                  const std::uint8_t* tested, std::uint8_t* own) {
  const std::int64_t p = g.p(), q = g.q();
  for (std::int64_t i = 0; i < g.output_rows() * g.c; ++i) {
    const std::int64_t row = i / g.c;
    const auto at = [&](int tap) {
      const std::int64_t h = row / q % p * g.stride_h - g.pad_top + std::int64_t{tap} / g.s * g.dilation_h,
                         w = row % q * g.stride_w - g.pad_left + std::int64_t{tap} % g.s * g.dilation_w;
      const bool inside = tap < g.r * g.s && h >= 0 && h < g.h && w >= 0 && w < g.w;
      return inside ? x[((row / q / p * g.h + h) * g.w + w) * g.c + i % g.c] : -HUGE_VAL;
    };
    if (at(own[i]) - at(tested[i]) < 2 * margin) own[i] = tested[i];
  }
}

}  // namespace

PlainRuns::PlainRuns(Spec spec)
    : engine_(std::make_shared<Context::Impl>(
          compat::open_platform(BackendChoice::kReference, -1),
          ContextOptions{.backend = BackendChoice::kReference, .tune = false, .cache_directory = ""})),
      cpu_(engine_),
      spec_(std::move(spec)) {}

const Plan& PlainRuns::plan_in(DType dtype) {
  if (!plans_.contains(dtype))
    plans_.emplace(dtype, Plan(std::make_shared<const Plan::Impl>(
                              engine_, spec_.layer, in_type(spec_, dtype).input, PlanOptions{}, true)));
  return plans_.at(dtype);
}

TestedDecisions PlainRuns::download(const Context& context, const Plan& plan,
                                    const BackwardArgs& args) const {
  const auto on_host = [&](const Buffer& buffer) {
    Buffer copy = cpu_.allocate(buffer.bytes());
    context.copy(copy.data(), buffer.data(), buffer.bytes(), args.stream);
    return copy;
  };
  TestedDecisions result;
  for (std::size_t i = 0; i < plan.impl().deciders().size(); ++i) {
    const layers::Decisions each = plan.impl().decisions(i, args).value_or(layers::Decisions{});
    result.taken.push_back(on_host(each.taken));
    result.reversed.push_back(on_host(each.reversed));
  }
  return result;
}

Executable::Tracer PlainRuns::jitter(const layers::Disturbance& how, std::uint64_t run) const {
  return layers::jittering(*engine_->platform.inspector, how, run, nullptr);
}

TensorFile PlainRuns::run(DType dtype, const TensorFile& inputs, const LayerDecisions& imposed,
                          const Executable::Tracer& tracer) {
  const Plan& plan = plan_in(dtype);
  const auto impose = [&](const BackwardArgs& args) {
    for (std::size_t i = 0; i < imposed.size(); ++i) plan.impl().impose(i, imposed[i], args.saved, nullptr);
  };
  const Spec spec = in_type(spec_, dtype);
  return run_plan(cpu_, plan, spec, layer_inputs(spec, inputs),
                  {.tracer = tracer, .before_backward = impose});
}

PlainRuns::Deciding PlainRuns::deciding_values(DType dtype, const TensorFile& inputs,
                                               const Executable::Tracer& tracer, LayerDecisions* own,
                                               const std::vector<double>* margins) {
  Deciding values;
  void* result = nullptr;  // Of the last activation.
  const auto record = [&](const Executable::Part& part) {
    if (part.op == nullptr) return;
    const core::Op& op = *part.op;
    const std::size_t decider = values.size();
    const bool masks = op.kind == core::OpKind::kActivationMask, pools = op.kind == core::OpKind::kMaxPool;
    if (op.has_relu() && !masks && (*part.args)[Port::kY] != nullptr)
      values.push_back(before_relu(engine_->platform, op, *part.args));
    if (pools || (masks && !op.has_relu()))
      values.push_back(
          widened((*part.args)[pools ? Port::kX : Port::kY], dtype, element_count(op.shape.input_shape())));
    if (!masks) result = (*part.args)[Port::kY];
    if (margins != nullptr && values.size() > decider && !pools)
      nudge(op.activation().kinks(), values.back(), (*margins)[decider], static_cast<double*>(result));
    if (tracer) tracer(part);
  };
  const Plan& plan = plan_in(dtype);
  const Spec spec = in_type(spec_, dtype);
  TensorFile used = layer_inputs(spec, inputs);
  if (own == nullptr) used.tensors.erase("dy");
  run_plan(cpu_, plan, spec, used, {.tracer = record, .before_backward = [&](const BackwardArgs& args) {
                                      *own = download(cpu_, plan, args).taken;
                                    }});
  return values;
}

LayerDecisions PlainRuns::reconcile(const LayerDecisions& tested, const TensorFile& inputs, DType precision,
                                    const layers::Disturbance& rounding) {
  constexpr std::uint64_t kRuns = 4;
  LayerDecisions own;
  const Deciding exact = deciding_values(DType::kF64, inputs, {}, &own);
  std::vector<double> margins(exact.size());
  for (std::uint64_t run = 0; run < kRuns; ++run) {
    const Deciding moved = deciding_values(precision, inputs, jitter(rounding, run), nullptr);
    for (std::size_t i = 0; i < exact.size(); ++i) {
      for (std::size_t j = 0; j < exact[i].size(); ++j)
        margins[i] = std::fmax(margins[i], 2 * std::abs(moved[i][j] - exact[i][j]));
    }
  }
  const Deciding nudged =
      deciding_values(DType::kF64, inputs, jitter({.residue = rounding.residue}, 0), nullptr, &margins);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i].bytes() == 0 || tested.at(i).bytes() == 0) continue;
    const core::Op& op = plan_in(DType::kF64).impl().deciders()[i].op;
    const auto* const from = static_cast<const std::uint8_t*>(tested[i].data());
    auto* const to = static_cast<std::uint8_t*>(own[i].data());
    if (op.kind == core::OpKind::kMaxPool) {
      adopt_maxima(op.shape, exact[i], margins[i], from, to);
    } else {
      adopt_sides(op.activation().kinks(), exact[i], nudged[i], margins[i], from, to);
    }
  }
  return own;
}

}  // namespace twinfuse::api
