#include "compat/checker.hpp"

#include <algorithm>

#include "compat/fault.hpp"
#include "compat/range.hpp"
#include "core/text.hpp"

namespace twinfuse::compat {
namespace {

using core::Against;

constexpr std::size_t kKeptMismatches = 100;

// Who is asked to run an op again, in order. If none can, the op's f64 definition stands in, as "oracle".
std::vector<std::string> rivals(const Kernel& kernel) {
  if (kernel.backend == "legacy") return {"graph"};
  if (kernel.backend == "graph") return {"legacy"};
  if (kernel.backend == kHelper) return {"legacy", "graph"};
  if (kernel.op.dtype == DType::kF64) return {};  // The oracle would only repeat the same arithmetic.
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

void count(CheckSummary& summary, const Kernel& kernel, const std::string& other, double share) {
  auto pair = std::ranges::find_if(summary.pairs, [&](const PairCount& each) {
    return each.backend == kernel.backend && each.other_backend == other;
  });
  if (pair == summary.pairs.end()) pair = summary.pairs.insert(pair, {kernel.backend, other});
  ++summary.comparisons;
  ++pair->comparisons;
  pair->convolutions += kernel.op.is_convolution() ? 1 : 0;
  pair->worst = std::max(pair->worst, share);
}

}  // namespace

CheckSummary Checker::summary() const {
  const std::lock_guard lock(mutex_);
  return summary_;
}

void Checker::warn(const std::string& message) const {
  if (options_.log) options_.log(LogLevel::kWarning, message);
}

Checker::Pass::Pass(Checker& checker, const std::vector<const Instruction*>& instructions, Stream stream)
    : checker_(checker),
      stream_(stream),
      scratch_(checker.platform_.device),
      comparator_(checker.platform_, stream) {
  Selector::Session session(checker.selector_);
  std::map<std::string, std::vector<core::Op>> first_asked;
  for (const Instruction* instruction : instructions) {
    const std::vector<std::string> names = rivals(*instruction->kernel);
    if (!names.empty()) first_asked[names.front()].push_back(instruction->kernel->op);
  }
  for (const auto& [name, ops] : first_asked) session.prepare(ops, {name});
  for (const Instruction* instruction : instructions) {
    try {
      Twin twin;
      for (const std::string& name : rivals(*instruction->kernel)) {
        const ChoicePtr choice = session.resolve(instruction->kernel->op, {name});
        twin.lead = lead_of(*choice, name);
        twin.choice = twin.lead ? choice : nullptr;
        if (twin.lead) break;
      }
      twins_[instruction->kernel.get()] = twin;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
    }
  }
}

// The twin goes first, since the live op overwrites the old values of what it updates.
core::Problem Checker::Pass::run_twin(const Instruction& instruction, const core::Args& args,
                                      const Twin& twin) {
  core::Device& device = *checker_.platform_.device;
  const core::Op& op = instruction.kernel->op;
  const std::vector<core::PortInfo> ports = core::ports(op);
  // Tensor i is the twin's copy of port i, and tensor kPortCount + i holds that port's old values.
  std::vector<std::size_t> sizes(std::size_t{2} * core::kPortCount);
  core::Step step{op, {}, ""};
  for (const core::PortInfo& info : ports) {
    const int i = step.tensors[info.port] = static_cast<int>(info.port);
    if (info.writes() && twin.choice) sizes[i] = info.bytes();
    if (info.access == core::Access::kUpdate) sizes[core::kPortCount + i] = info.bytes();
  }
  std::vector<Instruction> second;
  if (twin.choice) expand(*twin.choice, step, sizes, second);
  std::vector<void*> addresses = scratch_.carve(sizes);

  core::Problem problem{op, args, args};
  for (const core::PortInfo& info : ports) {
    const int i = static_cast<int>(info.port);
    if (!info.writes()) addresses[i] = args[info.port];
    problem.other[info.port] = addresses[i];
    if (info.access == core::Access::kWrite) poison(device, addresses[i], sizes[i], stream_);
    if (info.access != core::Access::kUpdate) continue;
    problem.in[info.port] = addresses[core::kPortCount + i];
    device.copy(problem.in[info.port], args[info.port], info.bytes(), stream_);
    if (twin.choice) device.copy(addresses[i], args[info.port], info.bytes(), stream_);
  }
  for (const Instruction& each : second)
    each.kernel->plan->run(each.args(addresses), each.workspace_in(addresses), stream_);
  return problem;
}

void Checker::Pass::run(const Instruction& instruction, const core::Args& args, void* workspace,
                        const SaveReplay& save) {
  const auto unless_out_of_memory = [&](const std::function<void()>& work) {
    try {
      work();
      return true;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      return false;
    }
  };
  const Kernel& kernel = *instruction.kernel;
  const auto twin = twins_.find(&kernel);
  core::Problem problem;
  const bool ready = twin != twins_.end() &&
                     unless_out_of_memory([&] { problem = run_twin(instruction, args, twin->second); });
  kernel.plan->run(args, workspace, stream_);
  plant(checker_.options_.fault, instruction, args, checker_.platform_, stream_);
  if (!ready || !unless_out_of_memory([&] { judge(instruction, problem, twin->second, save); })) {
    checker_.update([](CheckSummary& summary) { ++summary.skipped; });
  }

  const std::string excess = out_of_range(kernel.op, args, *checker_.platform_.device, stream_);
  if (excess.empty()) return;
  bool first = false;
  checker_.update([&](CheckSummary& summary) {
    ++summary.range_warnings;
    first = checker_.warned_of_range_.insert(instruction.layer).second;
  });
  if (first) checker_.warn(core::text("In ", instruction.layer, ", ", excess, ". Run this layer in f32."));
}

void Checker::Pass::judge(const Instruction& instruction, const core::Problem& problem, const Twin& twin,
                          const SaveReplay& save) {
  const Kernel& kernel = *instruction.kernel;
  const std::string other = twin.lead ? twin.lead->backend : "oracle";
  const Finding finding = comparator_.compare(problem, twin.lead ? Against::kOtherRun : Against::kDefinition);
  // Kernels spread an input's NaN or Inf differently, and the step is lost to overflow either way.
  if (!finding.judged || (finding.failed() && !comparator_.inputs_are_finite(kernel.op, problem.in))) {
    checker_.update([](CheckSummary& summary) { ++summary.skipped; });
    return;
  }
  // Tolerances between two runs are estimates. The definition has exact ones, and tells which side is wrong.
  Finding live = finding, second;
  if (finding.failed() && twin.lead) {
    live = comparator_.compare(problem, Against::kDefinition, finding);
    second = comparator_.compare({kernel.op, problem.in, problem.other}, Against::kDefinition, finding);
  }
  checker_.update([&](CheckSummary& summary) {
    count(summary, kernel, other, std::max(live.tally.share(), second.tally.share()));
  });
  if (!live.failed() && !second.failed()) return;

  const core::Tally& tally = finding.tally;
  const Kernel& wrong = live.failed() ? kernel : *twin.lead;
  respond({instruction.layer, core::describe(kernel.op), finding.tensor(), finding.index(), kernel.backend,
           kernel.name, tally.worst_value, other, tally.worst_expected.value, tally.worst_expected.tolerance,
           tally.relative_error(), live.failed() && second.failed() ? "both" : wrong.backend},
          wrong, save);
  if (checker_.options_.on_mismatch != OnMismatch::kBan || !twin.lead || second.failed()) return;
  for (const core::PortInfo& info : core::ports(kernel.op)) {
    if (info.writes())
      checker_.platform_.device->copy(problem.out[info.port], problem.other[info.port], info.bytes(),
                                      stream_);
  }
}

void Checker::Pass::respond(Mismatch mismatch, const Kernel& wrong, const SaveReplay& save) {
  bool first = false;
  checker_.update(
      [&](CheckSummary& /*summary*/) { first = checker_.replayed_.insert(mismatch.layer).second; });
  try {
    if (first && !checker_.options_.replay_directory.empty()) mismatch.replay_file = save(mismatch);
  } catch (const Error& error) {
    checker_.warn(core::text("The replay of ", mismatch.layer, " could not be saved. ", error.what()));
  }
  checker_.update([&](CheckSummary& summary) {
    ++summary.mismatches;
    if (summary.first_mismatches.size() < kKeptMismatches) summary.first_mismatches.push_back(mismatch);
  });
  if (checker_.options_.on_mismatch == OnMismatch::kThrow) core::fail(ErrorCode::kMismatch, mismatch);
  const bool ban = checker_.options_.on_mismatch == OnMismatch::kBan;
  if (ban) checker_.selector_.ban(wrong);
  checker_.warn(core::text(
      mismatch, ban ? core::text(" The ", wrong.backend, " plan ", wrong.name, " is now banned.") : ""));
}

}  // namespace twinfuse::compat
