#include "compat/select/trial.hpp"

#include "ops/group.hpp"

namespace twinfuse::compat {

using core::Against;
using core::TrialKind;

namespace {

bool convolves(const core::Op& op) {
  return std::ranges::any_of(core::members(op), &core::Op::is_convolution, &core::Member::op);
}

// One of cuDNN's engines for these is a few roundings off. That stays just within the tolerance on some
// generated data, but not on images. A right plan rounds only its result.
bool rounds_too_often(const core::Problem& problem, const Finding& finding) {
  const core::Op& op = problem.op;
  return op.kind == core::OpKind::kWeightGrad && op.shape.groups > 1 && !op.is_group() &&
         core::is_16_bit(op.dtype) && finding.tally.relative_error() > 1.25 * problem.unit();
}

}  // namespace

bool minds_flat_data(const core::Op& op) {
  if (op.is_group()) return std::ranges::any_of(core::members(op), minds_flat_data, &core::Member::op);
  if (op.kind == core::OpKind::kFinalize) return op.moments() == core::Moments::kCentred;
  return !op.is_layer_norm() &&
         (core::takes_statistics(op) || core::takes_gradient_sums(op) || core::sums_over_rows(op) ||
          op.kind == core::OpKind::kFactorGrad || op.kind == core::OpKind::kPlaneSums);
}

Trial::Trial(const Platform& platform, TrialMemory& memory, const core::Op& op, bool repeatable)
    : platform_(platform),
      memory_(memory),
      stream_(platform.device->own_stream()),
      ports_(core::ports(op)),
      problem_{op},
      twice_(repeatable || std::ranges::any_of(ports_, &core::PortInfo::transient)) {
  std::vector<std::size_t> sizes;
  std::vector<void**> slots;
  for (const core::PortInfo& info : ports_) {
    if (info.reads()) slots.push_back(&problem_.in[info.port]);
    if (info.writes()) slots.push_back(&problem_.out[info.port]);
    if (info.writes() && twice_ && !info.transient) slots.push_back(&problem_.other[info.port]);
    sizes.resize(slots.size(), info.bytes());
  }
  const std::vector<void*> pieces = memory.tensors.carve(sizes);
  for (std::size_t i = 0; i < slots.size(); ++i) *slots[i] = pieces[i];
  // A plan takes one set of pointers, so each set of outputs also points at the inputs.
  for (const core::PortInfo& info : ports_) {
    if (!info.writes()) problem_.out[info.port] = problem_.other[info.port] = problem_.in[info.port];
    if (info.transient) problem_.other[info.port] = problem_.out[info.port];
  }
}

core::Args Trial::without_transients(core::Args args) const {
  for (const core::PortInfo& info : ports_) {
    if (info.transient) args[info.port] = nullptr;
  }
  return args;
}

void Trial::generate(const core::PortInfo& info, void* data, bool ends_only) {
  platform_.inspector->apply(
      core::TrialData::of(problem_.op, info, data, inputs_.value_or(TrialKind::kNoise), ends_only), stream_);
}

void Trial::prepare_inputs(TrialKind kind) {
  if (inputs_ == kind) return;
  const bool ends_only = inputs_ && inputs_ != TrialKind::kFlat && kind != TrialKind::kFlat;
  inputs_ = kind;
  problem_.noisy = kind != TrialKind::kFlat;
  for (const core::PortInfo& info : ports_) {
    if (info.reads()) generate(info, problem_.in[info.port], ends_only);
  }
}

void Trial::run(const core::Plan& plan, const core::Args& outputs) {
  core::Device& device = *platform_.device;
  void* workspace = memory_.workspace.take(plan.workspace_bytes());
  poison(device, workspace, plan.workspace_bytes(), stream_);
  for (const core::PortInfo& info : ports_) {
    if (info.access == core::Access::kWrite && outputs[info.port] != nullptr)
      poison(device, outputs[info.port], info.bytes(), stream_);
    if (info.access == core::Access::kUpdate) generate(info, outputs[info.port], false);
  }
  plan.run(outputs, workspace, stream_);
}

std::string Trial::admit(const core::Plan& plan, bool exact, Scrutiny scrutiny) {
  problem_.exact = exact;
  memory_.comparator.set_brief(scrutiny != Scrutiny::kFull);
  const auto fault = [&](Against against) {
    const Finding finding = memory_.comparator.compare(problem_, against);
    return finding.failed() ? finding.sentence() : "";
  };
  prepare_inputs(TrialKind::kNoise);
  run(plan, problem_.out);
  const Finding first = memory_.comparator.compare(problem_, Against::kDefinition);
  if (first.failed()) return first.sentence();
  if (rounds_too_often(problem_, first)) return "it rounds more than its result: " + first.sentence();
  // Samples could miss an element that was left unwritten.
  if (convolves(problem_.op)) {
    if (std::string found = fault(Against::kItself); !found.empty())
      return "it leaves a NaN or Inf: " + found;
  }
  if (twice_) {
    run(plan, without_transients(problem_.other));
    if (std::string found = fault(Against::kSameBits); !found.empty()) return "two runs differ: " + found;
  }
  if (scrutiny == Scrutiny::kFamiliar) return {};
  prepare_inputs(TrialKind::kNonFinite);
  run(plan, problem_.out);
  if (std::string found = fault(Against::kNonFinite); !found.empty())
    return "it hides a NaN or Inf: " + found;
  if (!minds_flat_data(problem_.op)) return {};
  memory_.comparator.set_brief(true);
  prepare_inputs(TrialKind::kFlat);
  run(plan, problem_.out);
  const std::string found = fault(Against::kDefinition);
  return found.empty() ? "" : "on flat data, " + found;
}

double Trial::microseconds(const core::Plan& plan) {
  prepare_inputs(TrialKind::kNoise);
  const core::Args args = without_transients(problem_.out);
  run(plan, args);
  platform_.device->synchronize(stream_);
  void* workspace = memory_.workspace.take(plan.workspace_bytes());
  return platform_.device->time([&] { plan.run(args, workspace, stream_); }, stream_);
}

}  // namespace twinfuse::compat
