#include "kernel_shares.hpp"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "compat/select/trial.hpp"

namespace bench {
namespace {

using namespace twinfuse;

constexpr int kTargetPercent = 80;

struct Timing {
  std::string kernel;
  std::string fault;  // Empty if admission passed it.
  double microseconds = 0, share = 0;

  bool is_wrong() const { return !fault.empty(); }
  int percent() const { return static_cast<int>(100 * share); }  // Rounded down, so that 80 meets the target.
};

// cuBLASLt ignores TWINFUSE_MAX_ARCH, so it would meet the target for a kernel that does not.
bool is_ours(const core::Candidate& candidate) {
  return candidate.tier != core::Tier::kLastResort && !candidate.name.starts_with("cublasLt");
}

std::vector<Timing> time_kernels(const compat::Platform& platform, compat::TrialMemory& memory,
                                 const core::Op& op, double copy_bytes_per_second) {
  const auto native = std::ranges::find(platform.backends, compat::kHelper, &core::Backend::name);
  compat::Trial trial(platform, memory, op, false);
  std::vector<Timing> timings;
  for (const core::Candidate& candidate : (*native)->offer(op, false).candidates) {
    if (!is_ours(candidate)) continue;
    const core::Built built = candidate.build();
    Timing& timing = timings.emplace_back(Timing{
        candidate.name,
        built.plan ? trial.admit(*built.plan, candidate.exact, compat::Scrutiny::kBrief) : built.refusal});
    if (timing.is_wrong()) continue;
    timing.microseconds = trial.microseconds(*built.plan);
    timing.share = 1e6 * static_cast<double>(core::traffic(op)) / timing.microseconds / copy_bytes_per_second;
  }
  if (timings.empty()) timings.push_back({"none", "no kernel of ours takes this op on this GPU"});
  return timings;
}

void print_json(const KernelCase& subject, const Timing& timing, std::ostream& out) {
  nlohmann::ordered_json line{{"case", subject.name}, {"kernel", timing.kernel}};
  if (timing.is_wrong())
    line["fault"] = timing.fault;
  else
    line.update({{"microseconds", timing.microseconds}, {"share", timing.share}});
  out << line << std::endl;
}

void print_text(const KernelCase& subject, const Timing& timing, std::ostream& out) {
  out << std::left << std::setw(47) << subject.name << std::right;
  if (timing.is_wrong())
    out << timing.kernel << ": " << timing.fault << std::endl;
  else
    out << std::fixed << std::setprecision(1) << std::setw(7) << timing.microseconds << " us" << std::setw(5)
        << timing.percent() << "%  " << timing.kernel << std::endl;
}

}  // namespace

int print_shares(const compat::Platform& platform, const std::vector<KernelCase>& cases,
                 double copy_bytes_per_second, bool json, std::ostream& out) {
  compat::TrialMemory memory(platform);
  int missed = 0;
  for (const KernelCase& each : cases) {
    const std::vector<Timing> timings = time_kernels(platform, memory, each.op, copy_bytes_per_second);
    for (const Timing& timing : timings) (json ? print_json : print_text)(each, timing, out);
    if (std::ranges::any_of(timings, &Timing::is_wrong) ||
        std::ranges::max(timings, {}, &Timing::share).percent() < kTargetPercent)
      ++missed;
  }
  if (!json)
    out << std::ssize(cases) - missed << " of " << cases.size() << " ops reach " << kTargetPercent
        << "% of the copy speed and have no wrong kernel.\n";
  return missed;
}

}  // namespace bench
