#include "kernel_shares.hpp"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "compat/select/trial.hpp"
#include "twinfuse/error.hpp"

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

// Prints each line as soon as it is known, since a kernel that kills the GPU ends the run.
class Table {
 public:
  Table(const compat::Platform& platform, double copy_bytes_per_second, bool json, std::ostream& out)
      : platform_(platform), memory_(platform), copy_speed_(copy_bytes_per_second), json_(json), out_(out) {}

  std::vector<Timing> add(const KernelCase& subject) {
    const auto native = std::ranges::find(platform_.backends, compat::kHelper, &core::Backend::name);
    const core::Offer offer = (*native)->offer(subject.op, false);
    compat::Trial trial(platform_, memory_, subject.op, false);
    std::vector<Timing> timings;
    for (const core::Candidate& candidate : offer.candidates) {
      if (!is_ours(candidate)) continue;
      print(subject, timings.emplace_back(time(trial, subject.op, candidate)));
      platform_.device->synchronize(platform_.device->own_stream());
    }
    if (timings.empty())
      print(subject,
            timings.emplace_back(Timing{"none", "no kernel of ours takes this op. " + offer.refusal}));
    return timings;
  }

 private:
  Timing time(compat::Trial& trial, const core::Op& op, const core::Candidate& candidate) const try {
    const core::Built built = candidate.build();
    const std::string fault =
        built.plan ? trial.admit(*built.plan, candidate.exact, compat::Scrutiny::kFull) : built.refusal;
    if (!fault.empty()) return {candidate.name, fault};
    const double microseconds = trial.microseconds(*built.plan);
    return {candidate.name, "", microseconds,
            1e6 * static_cast<double>(core::traffic(op)) / microseconds / copy_speed_};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice) throw;
    return {candidate.name, error.what()};
  }

  void print(const KernelCase& subject, const Timing& timing) const {
    json_ ? print_json(subject, timing) : print_text(subject, timing);
  }

  void print_json(const KernelCase& subject, const Timing& timing) const {
    nlohmann::ordered_json line{{"case", subject.name},
                                {"kernel", timing.kernel},
                                {"device", platform_.description()},
                                {"copy_bytes_per_second", copy_speed_}};
    if (timing.is_wrong())
      line["fault"] = timing.fault;
    else
      line.update({{"microseconds", timing.microseconds}, {"share", timing.share}});
    out_ << line << std::endl;
  }

  void print_text(const KernelCase& subject, const Timing& timing) const {
    out_ << std::left << std::setw(47) << subject.name << std::right;
    if (timing.is_wrong())
      out_ << timing.kernel << ": " << timing.fault << std::endl;
    else
      out_ << std::fixed << std::setprecision(1) << std::setw(7) << timing.microseconds << " us"
           << std::setw(5) << timing.percent() << "%  " << timing.kernel << std::endl;
  }

  const compat::Platform& platform_;
  compat::TrialMemory memory_;
  double copy_speed_;
  bool json_;
  std::ostream& out_;
};

}  // namespace

Outcome print_shares(const compat::Platform& platform, const std::vector<KernelCase>& cases,
                     double copy_bytes_per_second, bool json, std::ostream& out) {
  Table table(platform, copy_bytes_per_second, json, out);
  int slow = 0, faulty = 0;
  for (const KernelCase& each : cases) {
    const std::vector<Timing> timings = table.add(each);
    if (std::ranges::any_of(timings, &Timing::is_wrong))
      ++faulty;
    else if (std::ranges::max(timings, {}, &Timing::share).percent() < kTargetPercent)
      ++slow;
  }
  if (!json)
    out << "Of " << cases.size() << " ops, " << slow << " fall short of " << kTargetPercent
        << "% of the copy speed, and " << faulty << " have a faulty kernel or none.\n";
  if (faulty > 0) return Outcome::kFaulty;
  return slow > 0 ? Outcome::kSlow : Outcome::kMet;
}

}  // namespace bench
