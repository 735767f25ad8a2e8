#include "compat/check/twins.hpp"

#include <algorithm>

#include "compat/out_of_memory.hpp"
#include "ops/decompose.hpp"

namespace twinfuse::compat {
namespace {

using core::Op;
using core::Tier;

// Who is asked to run an op again, in order. If none can, the op's f64 definition stands in, as "oracle".
std::vector<std::string> rivals(const Kernel& kernel, const Op& op) {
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
Twin lay_out(const core::Member& member, const Choice* choice, KernelPtr lead) {
  const Op& op = member.op;
  Twin twin{member,
            std::move(lead),
            {},
            std::vector<std::size_t>(std::size_t{2} * core::kPortCount),
            core::ports(op)};
  core::Step step{op, {}, ""};
  for (const core::PortInfo& info : twin.ports) {
    const int i = step.tensors[info.port] = static_cast<int>(info.port);
    if (info.writes() && choice != nullptr) twin.tensor_bytes[i] = info.bytes();
    if (info.access == core::Access::kUpdate) twin.tensor_bytes[Twin::old_values(info.port)] = info.bytes();
  }
  if (choice != nullptr) expand(*choice, step, twin.tensor_bytes, twin.instructions);
  return twin;
}

// What is quick and compiles nothing comes first. Apart from convolutions the definition sees every element,
// so our own kernels need no other twin than that.
Twin plan_twin(Selector::Session& session, const Kernel& live, const core::Member& member) {
  for (const bool quick : {true, false}) {
    if (!quick && live.backend == kHelper && !member.op.is_convolution()) break;
    for (const std::string& name : rivals(live, member.op)) {
      const ChoicePtr choice = resolve(session, member.op, {.own = name, .compile = !quick});
      KernelPtr lead = lead_of(*choice, name);
      if (lead && (!quick || is_quick(*choice))) return lay_out(member, choice.get(), std::move(lead));
    }
  }
  return lay_out(member, nullptr, nullptr);
}

// Builds side by side what planning these twins will start with.
void prepare(Selector::Session& session, const std::vector<KernelPtr>& kernels) {
  std::map<std::string, std::vector<Op>> first_asked;
  for (const KernelPtr& kernel : kernels) {
    for (const core::Member& member : core::members(kernel->op)) {
      const std::vector<std::string> names = rivals(*kernel, member.op);
      if (!names.empty()) first_asked[names.front()].push_back(member.op);
    }
  }
  for (const auto& [name, ops] : first_asked) session.prepare(ops, {.own = name, .compile = false});
  std::vector<Op> compiled;
  for (const KernelPtr& kernel : kernels) {
    if (kernel->backend == "legacy" && !kernel->op.is_convolution()) compiled.push_back(kernel->op);
  }
  session.prepare(compiled, {"graph"});
}

}  // namespace

Twin Twins::stand_in(const core::Member& member) {
  Selector::Session session(selector_);
  return lay_out(member, session.resolve(member.op, {}).get(), nullptr);
}

void Twins::forget_stale() {
  const auto banned = [&](const Instruction& each) { return selector_.is_banned(*each.kernel); };
  const auto stale = [&](const Twin& twin) { return std::ranges::any_of(twin.instructions, banned); };
  std::erase_if(kept_, [&](const auto& entry) {
    return entry.second.live.expired() || std::ranges::any_of(*entry.second.twins, stale);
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
      twins[kept->first] = kept->second.twins;
    } else if (std::ranges::count(missing, instruction->kernel) == 0) {
      missing.push_back(instruction->kernel);
    }
  }
  if (missing.empty()) return twins;

  Selector::Session session(selector_);
  prepare(session, missing);
  for (const KernelPtr& kernel : missing) {
    unless_out_of_memory([&] {
      const auto own = std::make_shared<std::vector<Twin>>();
      for (const core::Member& member : core::members(kernel->op))
        own->push_back(plan_twin(session, *kernel, member));
      twins[kernel.get()] = own;
      kept_[kernel.get()] = {kernel, own};
    });
  }
  return twins;
}

}  // namespace twinfuse::compat
