#include "compat/check/checker.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "compat/check/fault.hpp"
#include "compat/check/slices.hpp"
#include "compat/out_of_memory.hpp"

namespace twinfuse::compat {
namespace {

using core::Against;

constexpr std::size_t kKeptMismatches = 100;

void count(CheckSummary& summary, const Kernel& kernel, const core::Op& op, const std::string& other,
           double share) {
  auto pair = std::ranges::find_if(summary.pairs, [&](const PairCount& each) {
    return each.backend == kernel.backend && each.other_backend == other;
  });
  if (pair == summary.pairs.end()) pair = summary.pairs.insert(pair, {kernel.backend, other});
  ++summary.comparisons;
  ++pair->comparisons;
  pair->convolutions += op.is_convolution() ? 1 : 0;
  pair->worst = std::max(pair->worst, share);
}

// Those of all the twins, one after the other, and then of the live op's transient results.
std::vector<std::size_t> tensor_bytes_of(const Kernel& live, const std::vector<Twin>& twins) {
  std::vector<std::size_t> all;
  for (const Twin& twin : twins) all.insert(all.end(), twin.tensor_bytes.begin(), twin.tensor_bytes.end());
  for (const core::PortInfo& info : core::ports(live.op)) {
    if (info.transient) all.push_back(info.bytes());
  }
  return all;
}

void run_instructions(const Twin& twin, const std::vector<void*>& addresses, Stream stream) {
  for (const Instruction& each : twin.instructions)
    each.kernel->plan->run(each.args(addresses), each.workspace_in(addresses), stream);
}

std::string block_of(const std::string& layer) {
  const std::size_t dot = layer.rfind('.');
  return dot == std::string::npos ? "" : layer.substr(0, dot);
}

}  // namespace

void Checker::launch(const Instruction& instruction, const core::Args& args, void* workspace,
                     Stream stream) const {
  const Kernel& kernel = *instruction.kernel;
  if (instruction.guard.note != nullptr)
    platform_.device->apply(core::GuardRawSums{kernel.op, args, instruction.guard}, stream);
  kernel.plan->run(args, workspace, stream);
  plant(options_.fault, instruction, args, platform_, stream);
}

void Checker::count_region(std::optional<double> share) {
  update([&](CheckSummary& summary) {
    ++(share ? summary.regions : summary.skipped);
    summary.worst_region = std::max(summary.worst_region, share.value_or(0));
  });
}

CheckSummary Checker::summary() {
  ranges_.collect();
  const std::lock_guard lock(mutex_);
  summary_.range_warnings = ranges_.warnings();
  return summary_;
}

std::optional<double> Checker::take_distance() {
  const std::lock_guard lock(mutex_);
  return std::exchange(distance_, std::nullopt);
}

void Checker::warn(const std::string& message) const {
  if (options_.log) options_.log(LogLevel::kWarning, message);
}

Checker::Pass::Pass(Checker& checker, const std::vector<const Instruction*>& instructions, Stream stream)
    : checker_(checker),
      stream_(stream),
      scratch_(checker.platform_.device),
      comparator_(checker.platform_, stream),
      twins_(checker.twins_.of(instructions)) {
  std::size_t most = 0;
  for (const auto& [kernel, twins] : twins_)
    most = std::max(most, Scratch::total(tensor_bytes_of(*kernel, *twins)));
  // If the largest does not fit, the others may still.
  unless_out_of_memory([&] { scratch_.take(most); });
}

// Comes before the live op, which overwrites the old values of what it updates. `all` gains room for the
// transient results.
std::vector<Checker::Pass::SecondRun> Checker::Pass::prepare(const Kernel& live, core::Args& all,
                                                             const std::vector<Twin>& twins) {
  core::Device& device = *checker_.platform_.device;
  const std::vector<void*> pieces = scratch_.carve(tensor_bytes_of(live, twins));
  const std::vector<core::PortInfo> ports = core::ports(live.op);
  for (auto room = pieces.end() - std::ranges::count_if(ports, &core::PortInfo::transient);
       const core::PortInfo& info : ports) {
    if (info.transient) all[info.port] = *room++;
  }
  std::vector<SecondRun> runs;
  for (auto next = pieces.begin(); const Twin& twin : twins) {
    const core::Args args = twin.member.pick(all);
    const auto first = std::exchange(next, next + std::ssize(twin.tensor_bytes));
    SecondRun& second = runs.emplace_back(
        SecondRun{{.op = twin.member.op, .in = args, .out = args, .exact = live.exact}, {first, next}});
    for (const core::PortInfo& info : twin.ports) {
      void*& own = second.addresses[static_cast<int>(info.port)];
      if (!info.writes()) own = args[info.port];
      second.problem.other[info.port] = own;
      if (info.access != core::Access::kUpdate) continue;
      second.problem.in[info.port] = second.addresses[Twin::old_values(info.port)];
      device.queue_copy(second.problem.in[info.port], args[info.port], info.bytes(), stream_);
      if (twin.lead) device.queue_copy(own, args[info.port], info.bytes(), stream_);
    }
  }
  return runs;
}

// Comes after it, so that the device has work while the host sets up the twin's calls.
void Checker::Pass::run_twin(const Twin& twin, const std::vector<void*>& addresses) {
  std::vector<std::pair<void*, std::size_t>> outputs;  // Neighbours are joined.
  for (const core::PortInfo& info : twin.ports) {
    if (info.access != core::Access::kWrite) continue;
    const int i = static_cast<int>(info.port);
    if (outputs.empty() || core::advance(outputs.back().first, outputs.back().second) != addresses[i])
      outputs.emplace_back(addresses[i], 0);
    outputs.back().second += core::aligned(twin.tensor_bytes[i]);
  }
  for (const auto& [data, bytes] : outputs) poison(*checker_.platform_.device, data, bytes, stream_);
  run_instructions(twin, addresses, stream_);
}

void Checker::Pass::run(const Instruction& instruction, core::Args args, void* workspace,
                        const SaveReplay& save) {
  const Kernel& kernel = *instruction.kernel;
  const auto twins = twins_.find(&kernel);
  std::vector<SecondRun> seconds;
  const bool ready =
      twins != twins_.end() && unless_out_of_memory([&] { seconds = prepare(kernel, args, *twins->second); });
  checker_.launch(instruction, args, workspace, stream_);
  if (instruction.guard.note != nullptr &&
      is_out_of_range(instruction, args, *checker_.platform_.device, stream_)) {
    beyond_range_.insert(block_of(instruction.layer));
    checker_.ranges_.collect();
  }
  const auto run_and_judge = [&] {
    const std::vector<Twin>& all = *twins->second;
    std::vector<bool> repairs;  // They come last, so that each op is judged on what it really read.
    for (std::size_t i = 0; i < all.size(); ++i) {
      run_twin(all[i], seconds[i].addresses);
      repairs.push_back(judge(instruction, instruction.layer_of(i), seconds[i].problem, all[i], save));
    }
    std::set<core::Port> changed;  // Of the group's.
    for (std::size_t i = 0; i < all.size(); ++i) {
      const Twin& twin = all[i];
      const bool stale = std::ranges::any_of(twin.ports, [&](const core::PortInfo& info) {
        return info.reads() && changed.contains(twin.member.place(info.port));
      });
      if (repairs[i]) repair(twin, seconds[i].problem);
      if (stale) run_again(twin.member, seconds[i].problem);
      for (const core::PortInfo& info : twin.ports) {
        if (info.writes() && (repairs[i] || stale)) changed.insert(twin.member.place(info.port));
      }
    }
  };
  if (!ready || !unless_out_of_memory(run_and_judge))
    checker_.update([](CheckSummary& summary) { ++summary.skipped; });
}

// Whether the op works on one of cuDNN's forms, in a block where those have left their range.
bool Checker::Pass::is_beyond_range(const Instruction& instruction) const {
  const core::Op& op = instruction.kernel->op;
  return (op.half_scale || finalizes_raw_sums(op)) && beyond_range_.contains(block_of(instruction.layer));
}

bool Checker::Pass::judge(const Instruction& instruction, const std::string& layer,
                          const core::Problem& problem, const Twin& twin, const SaveReplay& save) {
  const Kernel& kernel = *instruction.kernel;
  std::string other = twin.lead ? twin.lead->backend : "oracle";
  const Finding finding = comparator_.compare(problem, twin.lead ? Against::kOtherRun : Against::kDefinition);
  // Kernels spread an input's NaN or Inf differently, and the step is lost to overflow either way.
  if (!finding.judged || (finding.failed() && !comparator_.inputs_are_finite(problem.op, problem.in))) {
    checker_.update([](CheckSummary& summary) { ++summary.skipped; });
    return false;
  }
  // Tolerances between two runs are estimates. The definition has exact ones, and tells which side is wrong.
  Finding live = finding, second;
  if (finding.failed() && twin.lead) {
    live = comparator_.compare(problem, Against::kDefinition, finding);
    second = comparator_.compare(
        {.op = problem.op, .in = problem.in, .out = problem.other, .exact = twin.lead->exact},
        Against::kDefinition, finding);
  }
  const bool excused = second.failed() && is_beyond_range(instruction);
  if (excused) second = {};
  if (excused || (finding.failed() && finding.against == Against::kDefinition)) other = "oracle";
  checker_.update([&](CheckSummary& summary) {
    summary.out_of_range += excused ? 1 : 0;
    const double share = std::max(live.tally.share(), second.tally.share());
    count(summary, kernel, problem.op, other, share);
    checker_.distance_ = std::max(checker_.distance_.value_or(0), share);
  });
  if (!live.failed() && !second.failed()) return false;

  mismatched_ = true;
  const Finding& shown = excused ? live : finding;
  const core::Tally& tally = shown.tally;
  const Kernel& wrong = live.failed() ? kernel : *twin.lead;
  checker_.respond(
      {layer, core::describe(problem.op), shown.tensor(), shown.index(), kernel.backend, kernel.name,
       tally.worst_value, other, tally.worst_expected.value, tally.worst_expected.tolerance,
       tally.relative_error(), live.failed() && second.failed() ? "both" : wrong.backend},
      &wrong, save);
  return checker_.options_.on_mismatch == OnMismatch::kBan && twin.lead && !second.failed() && !excused;
}

// A member of a group, after its input was repaired.
void Checker::Pass::run_again(const core::Member& member, const core::Problem& problem) {
  core::Device& device = *checker_.platform_.device;
  Twin alone = checker_.twins_.stand_in(member);
  if (alone.instructions.empty()) return;
  std::fill_n(alone.tensor_bytes.begin(), 2 * core::kPortCount, 0);  // Only its temporaries need room.
  Scratch scratch(checker_.platform_.device);
  std::vector<void*> addresses = scratch.carve(alone.tensor_bytes);
  for (const core::PortInfo& info : alone.ports) {
    addresses[static_cast<int>(info.port)] = problem.out[info.port];
    if (info.access == core::Access::kUpdate)
      device.queue_copy(problem.out[info.port], problem.in[info.port], info.bytes(), stream_);
  }
  run_instructions(alone, addresses, stream_);
  device.synchronize(stream_);
}

void Checker::Pass::repair(const Twin& twin, const core::Problem& problem) const {
  for (const core::PortInfo& info : twin.ports) {
    if (!info.writes()) continue;
    copy_slice(*checker_.platform_.device, {problem.out[info.port], info.slice},
               {problem.other[info.port], info.slice}, info.shape, info.dtype, stream_);
  }
}

void Checker::respond(Mismatch mismatch, const Kernel* wrong, const SaveReplay& save) {
  bool first = false;
  update([&](CheckSummary& /*summary*/) { first = replayed_.insert(mismatch.layer).second; });
  try {
    if (first && !options_.replay_directory.empty()) mismatch.replay_file = save(mismatch);
  } catch (const Error& error) {
    warn(core::text("The replay of ", mismatch.layer, " could not be saved. ", error.what()));
  }
  update([&](CheckSummary& summary) {
    ++summary.mismatches;
    if (summary.first_mismatches.size() < kKeptMismatches) summary.first_mismatches.push_back(mismatch);
  });
  if (options_.on_mismatch == OnMismatch::kThrow) core::fail(ErrorCode::kMismatch, mismatch);
  const bool ban = options_.on_mismatch == OnMismatch::kBan && wrong != nullptr;
  if (ban) selector_.ban(*wrong);
  warn(core::text(mismatch,
                  ban ? core::text(" The ", wrong->backend, " plan ", wrong->name, " is now banned.") : ""));
}

}  // namespace twinfuse::compat
