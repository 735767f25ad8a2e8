#include "support/op_run.hpp"

#include <cstring>

#include "ops/group.hpp"
#include "reference/backend.hpp"

namespace twinfuse::test {

OpRun::OpRun(const core::Op& op)
    : host_(compat::open_platform(BackendChoice::kReference, -1)), problem_{.op = op, .noisy = true} {
  for (const core::PortInfo& info : core::ports(op)) {
    if (info.reads()) {
      problem_.in[info.port] = allocate(info.bytes());
      host_.inspector->apply(core::TrialData::of(op, info, problem_.in[info.port]), nullptr);
    }
    for (core::Args* outputs : {&problem_.out, &problem_.other}) {
      (*outputs)[info.port] = info.writes() ? allocate(info.bytes()) : problem_.in[info.port];
    }
  }
}

void* OpRun::allocate(std::size_t bytes) {
  return buffers_.emplace_back(host_.device->allocate(bytes)).data();
}

void OpRun::run(const compat::Platform& platform, const compat::Choice& choice) {
  core::Device& device = *platform.device;
  problem_.exact = std::ranges::all_of(choice.kernels(), &compat::Kernel::exact);
  const std::vector<core::PortInfo> ports = core::ports(problem_.op);
  std::vector<std::size_t> sizes;
  core::Step step{problem_.op, {}, ""};
  for (const core::PortInfo& info : ports) {
    step.tensors[info.port] = static_cast<core::TensorId>(sizes.size());
    sizes.push_back(info.bytes());
  }
  std::vector<compat::Instruction> instructions;
  compat::expand(choice, step, sizes, instructions);

  // An allocation for each tensor lets compute-sanitizer see an access past its end.
  std::vector<Buffer> tensors;
  std::vector<void*> addresses;
  for (const std::size_t bytes : sizes) {
    addresses.push_back(tensors.emplace_back(device.allocate(bytes)).data());
    compat::poison(device, addresses.back(), bytes, nullptr);
  }
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (ports[i].reads()) device.copy(addresses[i], problem_.in[ports[i].port], sizes[i], nullptr);
  }
  for (const compat::Instruction& each : instructions) {
    each.kernel->plan->run(each.args(addresses), each.workspace_in(addresses), nullptr);
  }
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (ports[i].writes()) device.copy(problem_.out[ports[i].port], addresses[i], sizes[i], nullptr);
  }
}

void OpRun::run_oracle_into(const core::Args& outputs) {
  for (const core::PortInfo& info : core::ports(problem_.op)) {
    if (info.access == core::Access::kUpdate)
      std::memcpy(outputs[info.port], problem_.in[info.port], info.bytes());
  }
  reference::make_oracle()
      ->offer(problem_.op, false)
      .candidates.at(0)
      .build()
      .plan->run(outputs, nullptr, nullptr);
}

void OpRun::run_on_oracle() { run_oracle_into(problem_.out); }

compat::Finding OpRun::compare_with_oracle() {
  run_oracle_into(problem_.other);
  return compat::Comparator(host_, nullptr).compare(problem_, core::Against::kOtherRun);
}

compat::Finding OpRun::compare_with_definition() {
  return compat::Comparator(host_, nullptr).compare(problem_, core::Against::kDefinition);
}

compat::Finding OpRun::judge() {
  const core::Op& op = problem_.op;
  const bool chained = op.kind == core::OpKind::kGramCorrection || op.companion.link == core::Link::kResult ||
                       op.attached != core::Attached{};
  return chained ? compare_with_definition() : compare_with_oracle();
}

}  // namespace twinfuse::test
