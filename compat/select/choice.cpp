#include "compat/select/choice.hpp"

#include <algorithm>
#include <tuple>

#include "ops/group.hpp"

namespace twinfuse::compat {

void add_once(std::vector<CandidateReport>& list, const std::vector<CandidateReport>& more) {
  const auto key = [](const CandidateReport& each) {
    return std::tie(each.op, each.backend, each.plan, each.verdict, each.reason);
  };
  for (const CandidateReport& each : more) {
    if (std::ranges::find(list, key(each), key) == list.end()) list.push_back(each);
  }
}

CandidateReport Kernel::report(Verdict verdict, std::string reason) const {
  return {core::describe(op), backend, name, verdict, std::move(reason), microseconds};
}

std::vector<KernelPtr> Choice::kernels() const {
  std::vector<KernelPtr> all;
  if (kernel) all.push_back(kernel);
  for (const ChoicePtr& part : parts) {
    const std::vector<KernelPtr> some = part->kernels();
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

KernelPtr Choice::kernel_of(std::string_view backend) const {
  for (const KernelPtr& each : kernels()) {
    if (each->backend == backend) return each;
  }
  return nullptr;
}

double Choice::microseconds() const {
  double total = 0;
  for (const KernelPtr& each : kernels()) total += each->microseconds;
  return total;
}

std::vector<CandidateReport> Choice::all_rejected() const {
  std::vector<CandidateReport> all;
  add_once(all, rejected);
  for (const ChoicePtr& part : parts) add_once(all, part->all_rejected());
  return all;
}

std::vector<CandidateReport> Choice::failures() const {
  std::vector<CandidateReport> all = all_rejected();
  std::erase_if(all, [](const CandidateReport& each) {
    return each.verdict != Verdict::kWrong && each.verdict != Verdict::kBanned;
  });
  return all;
}

core::Args Instruction::args(const std::vector<void*>& addresses) const {
  core::Args result;
  for (int i = 0; i < core::kPortCount; ++i) {
    const core::TensorId tensor = tensors[static_cast<core::Port>(i)];
    if (tensor != core::kNoTensor) result.pointers[i] = addresses[tensor];
  }
  return result;
}

Choice with_rejected(Choice choice, const std::vector<CandidateReport>& earlier) {
  choice.rejected.insert(choice.rejected.begin(), earlier.begin(), earlier.end());
  return choice;
}

void expand(const Choice& choice, const core::Step& step, std::vector<std::size_t>& tensor_bytes,
            std::vector<Instruction>& out) {
  const auto add_tensor = [&](std::size_t bytes) {
    tensor_bytes.push_back(bytes);
    return static_cast<core::TensorId>(tensor_bytes.size()) - 1;
  };
  if (choice.kernel) {
    const std::size_t bytes = choice.kernel->plan->workspace_bytes();
    out.push_back({choice.kernel, step.tensors, bytes == 0 ? core::kNoTensor : add_tensor(bytes), step.layer,
                   step.member_layers});
    return;
  }
  const core::Program& inner = choice.decomposition;
  std::vector<core::TensorId> outer;
  outer.reserve(inner.tensor_bytes.size());
  for (int i = 0; i < std::ssize(inner.tensor_bytes); ++i) {
    outer.push_back(i < core::kPortCount ? step.tensors[static_cast<core::Port>(i)]
                                         : add_tensor(inner.tensor_bytes[i]));
  }
  auto name = step.member_layers.begin();  // A group's parts keep its members in order.
  for (std::size_t i = 0; i < inner.steps.size(); ++i) {
    core::Step part{inner.steps[i].op, {}, step.layer};
    for (const core::Member& member : core::members(part.op)) {
      if (name == step.member_layers.end()) break;
      if (member.role == core::Role::kFirst) part.layer = *name;
      if (part.op.is_group()) part.member_layers.push_back(*name);
      ++name;
    }
    for (const core::PortInfo& info : core::ports(part.op)) {
      core::TensorId& tensor = outer[inner.steps[i].tensors[info.port]];
      if (tensor == core::kNoTensor && !info.transient) tensor = add_tensor(info.bytes());
      part.tensors[info.port] = tensor;
    }
    expand(*choice.parts[i], part, tensor_bytes, out);
  }
}

}  // namespace twinfuse::compat
