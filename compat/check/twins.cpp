#include "compat/check/twins.hpp"

#include <algorithm>

#include "compat/out_of_memory.hpp"
#include "ops/decompose.hpp"

namespace twinfuse::compat {
namespace {

using core::Op;
using core::Tier;

// Who is asked to run an op again, in order. If none can, the op's f64 definition stands in, as "oracle".
std::vector<std::string> rivals(const Kernel& kernel) {
  const Op& op = kernel.op;
  if (kernel.backend == "legacy") return {"graph"};
  if (kernel.backend == "graph") return {"legacy"};
  if (kernel.backend == kHelper) {
    // The graph API's convolutions are precompiled, but outside f16 those with sums are slow.
    const bool sums = op.epilogue.bn_sums || op.moments() == core::Moments::kRaw;
    const bool graph_is_fast = op.is_convolution() && (op.dtype == DType::kF16 || !sums);
    if (graph_is_fast) return {"graph", "legacy"};
    return {"legacy", "graph"};
  }
  if (op.dtype == DType::kF64) return {};  // The oracle would only repeat the same arithmetic.
  return {"oracle"};
}

// A convolution counts as compared with a backend only if that backend did the convolution itself.
KernelPtr lead_of(const Choice& choice, const std::string& backend) {
  for (const KernelPtr& kernel : choice.kernels()) {
    if (kernel->backend == backend && kernel->op.is_convolution() == choice.op.is_convolution())
      return kernel;
  }
  return nullptr;
}

bool is_quick(const Choice& choice) {
  return std::ranges::all_of(choice.kernels(), [](const KernelPtr& kernel) {
    return kernel->tier == Tier::kFused || (kernel->tier == Tier::kUnfused && kernel->op.is_convolution());
  });
}

// The legacy API's call for a whole batch norm is many times slower than its fused ops for the parts.
bool goes_in_parts(const Op& op, const Policy& policy) {
  return op.kind == core::OpKind::kNorm && policy.own == "legacy";
}

ChoicePtr resolve(Selector::Session& session, const Op& op, const Policy& policy) {
  const std::optional<core::Program> parts = goes_in_parts(op, policy) ? core::decompose(op) : std::nullopt;
  if (!parts) return session.resolve(op, policy);
  Choice choice{.op = op, .decomposition = *parts};
  for (const core::Step& step : parts->steps) choice.parts.push_back(resolve(session, step.op, policy));
  if (!std::ranges::all_of(choice.parts, &Choice::found)) choice.parts.clear();
  return std::make_shared<Choice>(std::move(choice));
}

// Without a choice, it has room for the old values only.
TwinPtr lay_out(const Op& op, const Choice* choice, KernelPtr lead) {
  Twin twin{
      std::move(lead), {}, std::vector<std::size_t>(std::size_t{2} * core::kPortCount), core::ports(op)};
  core::Step step{op, {}, ""};
  for (const core::PortInfo& info : twin.ports) {
    const int i = step.tensors[info.port] = static_cast<int>(info.port);
    if (info.writes() && choice != nullptr) twin.tensor_bytes[i] = info.bytes();
    if (info.access == core::Access::kUpdate) twin.tensor_bytes[Twin::old_values(info.port)] = info.bytes();
  }
  if (choice != nullptr) expand(*choice, step, twin.tensor_bytes, twin.instructions);
  return std::make_shared<Twin>(std::move(twin));
}

// What is quick and compiles nothing comes first. Apart from convolutions the definition sees every element,
// so our own kernels need no other twin than that.
TwinPtr plan_twin(Selector::Session& session, const Kernel& live) {
  for (const bool quick : {true, false}) {
    if (!quick && live.backend == kHelper && !live.op.is_convolution()) break;
    for (const std::string& name : rivals(live)) {
      const ChoicePtr choice = resolve(session, live.op, {.own = name, .compile = !quick});
      KernelPtr lead = lead_of(*choice, name);
      if (lead && (!quick || is_quick(*choice))) return lay_out(live.op, choice.get(), std::move(lead));
    }
  }
  return lay_out(live.op, nullptr, nullptr);
}

// Builds side by side what planning these twins will start with.
void prepare(Selector::Session& session, const std::vector<KernelPtr>& kernels) {
  std::map<std::string, std::vector<Op>> first_asked;
  for (const KernelPtr& kernel : kernels) {
    const std::vector<std::string> names = rivals(*kernel);
    if (!names.empty()) first_asked[names.front()].push_back(kernel->op);
  }
  for (const auto& [name, ops] : first_asked) session.prepare(ops, {.own = name, .compile = false});
  std::vector<Op> compiled;
  for (const KernelPtr& kernel : kernels) {
    if (kernel->backend == "legacy" && !kernel->op.is_convolution()) compiled.push_back(kernel->op);
  }
  session.prepare(compiled, {"graph"});
}

}  // namespace

void Twins::forget_stale() {
  const auto banned = [&](const Instruction& each) { return selector_.is_banned(*each.kernel); };
  std::erase_if(kept_, [&](const auto& entry) {
    return entry.second.live.expired() || std::ranges::any_of(entry.second.twin->instructions, banned);
  });
}

Twins::ByKernel Twins::of(const std::vector<const Instruction*>& instructions) {
  const std::lock_guard lock(mutex_);
  forget_stale();
  ByKernel twins;
  std::vector<KernelPtr> missing;
  for (const Instruction* instruction : instructions) {
    const auto kept = kept_.find(instruction->kernel.get());
    if (kept != kept_.end()) {
      twins[kept->first] = kept->second.twin;
    } else if (std::ranges::count(missing, instruction->kernel) == 0) {
      missing.push_back(instruction->kernel);
    }
  }
  if (missing.empty()) return twins;

  Selector::Session session(selector_);
  prepare(session, missing);
  for (const KernelPtr& kernel : missing) {
    unless_out_of_memory([&] {
      const TwinPtr twin = plan_twin(session, *kernel);
      twins[kernel.get()] = twin;
      kept_[kernel.get()] = {kernel, twin};
    });
  }
  return twins;
}

}  // namespace twinfuse::compat
