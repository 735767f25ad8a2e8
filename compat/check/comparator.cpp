#include "compat/check/comparator.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "compat/check/slices.hpp"
#include "ops/group.hpp"

namespace twinfuse::compat {
namespace {

using core::Against;
using core::Port;

constexpr std::int64_t kFewestSamples = 96, kMostSamples = 16384;
constexpr std::int64_t kBriefDivisor = 16, kBriefVisits = 1 << 16;
// The size of a convolution's terms is only an estimate, which the definition overrules.
constexpr std::int64_t kMeasuredElements = 1 << 17;
constexpr std::size_t kFactors = 2;

// A NaN or Inf has to reach these. Whether it also reaches, say, invstd depends on how a kernel clamps.
bool carries_non_finite(Port port) {
  return core::class_of(port) == core::PortClass::kTensor || port == Port::kDFactor || port == Port::kBias ||
         port == Port::kMoment1 || port == Port::kMean || port == Port::kDGamma || port == Port::kDBeta ||
         port == Port::kProducts || port == Port::kSums;
}

std::int64_t channel_sum_count(const core::Op& op) {
  return core::takes_statistics(op) || core::takes_gradient_sums(op) ? core::summed_channels(op) : 0;
}

std::int64_t row_sum_count(const core::Op& op) { return op.is_layer_norm() ? op.shape.rows() : 0; }

core::Scan measure(const core::Op& op, const core::Args& inputs, const core::PortInfo& input) {
  return {{op, inputs, inputs}, input.port, element_count(input.shape), Against::kItself};
}

// One for each output that such a comparison looks at.
std::vector<Finding> open_findings(const core::Problem& problem, Against against) {
  const core::Op& op = problem.op;
  std::vector<Finding> findings;
  for (const core::PortInfo& info : core::ports(op)) {
    if (!info.writes() || (against == Against::kNonFinite && !carries_non_finite(info.port))) continue;
    if (against == Against::kItself && !core::is_floating(info.dtype)) continue;
    const core::Geometry masked = op.kind == core::OpKind::kConvForward ? op.shape.output() : op.shape;
    findings.push_back(
        {info.port, info.port == Port::kMask ? masked.input_shape() : info.shape, {}, false, against});
    if (against == Against::kOtherRun && problem.exact && core::is_per_channel(info.port) &&
        channel_sum_count(op) > 0)
      findings.push_back({info.port, info.shape});
  }
  return findings;
}

// One for each of the op's members. Each reads what the earlier ones wrote in this run.
std::vector<core::Problem> problems_of_members(const core::Problem& problem) {
  std::vector<core::Problem> all;
  core::Args inputs = problem.in;
  for (const core::Member& member : core::members(problem.op)) {
    all.push_back({member.op, member.pick(inputs), member.pick(problem.out), member.pick(problem.other),
                   nullptr, nullptr, problem.exact, problem.noisy});
    for (const core::PortInfo& info : core::ports(member.op)) {
      if (info.writes()) inputs[member.place(info.port)] = all.back().out[info.port];
    }
  }
  return all;
}

}  // namespace

std::string Finding::tensor() const {
  if (port == Port::kMoment1) return "mean";
  return std::string(port == Port::kMoment2 ? "variance" : core::name(port));
}

Shape Finding::index() const {
  Shape result(shape.size());
  std::int64_t rest = tally.worst_index;
  for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) result[axis] = rest % shape[axis];
  return result;
}

std::string Finding::sentence() const {
  return core::text(tensor(), core::shape_text(index()), " is ", tally.worst_value, " where ",
                    tally.worst_expected.value, " is expected, within ", tally.worst_expected.tolerance,
                    "; the relative error of the whole is ", tally.relative_error());
}

Comparator::Room Comparator::make_room(std::size_t scans, std::int64_t sums) {
  const std::size_t sum_bytes = sums * sizeof(core::ChannelSums);
  const std::size_t workspace = std::max(scans, kFactors) * platform_.inspector->tallies_per_scan();
  const std::vector<void*> pieces =
      scratch_.carve({sum_bytes, (kFactors + scans) * sizeof(core::Tally), workspace * sizeof(core::Tally)});
  if (sums > 0) platform_.device->fill(pieces[0], 0, sum_bytes, stream_);
  return {static_cast<core::ChannelSums*>(pieces[0]), static_cast<core::Tally*>(pieces[1]),
          static_cast<core::Tally*>(pieces[2])};
}

std::int64_t Comparator::sample_count(const core::Op& op) const {
  const std::int64_t affordable = platform_.inspector->term_budget() / core::term_count(op);
  return std::max(kFewestSamples, std::min(affordable, kMostSamples) / (brief_ ? kBriefDivisor : 1));
}

void Comparator::take_sums(core::Problem& problem, core::ChannelSums* sums) {
  const std::int64_t channels = channel_sum_count(problem.op);
  if (channels > 0) platform_.inspector->sum_channels(problem, sums, stream_);
  if (row_sum_count(problem.op) > 0) platform_.inspector->sum_rows(problem, sums + channels, stream_);
  problem.sums = channels > 0 ? sums : nullptr;
  problem.row_sums = sums + channels;
}

// The measures stay on the device, in the first results.
void Comparator::measure_factors(core::Scan& scan, const Room& room) {
  const core::Op& op = scan.problem.op;
  std::vector<core::Scan> factors;
  for (const core::PortInfo& info : core::ports(op)) {
    const bool factor = info.port == Port::kW || info.port == Port::kDy ||
                        (info.port == Port::kX && op.kind != core::OpKind::kDataGrad);
    if (factor) factors.emplace_back(measure(op, scan.problem.in, info)).most = kMeasuredElements;
  }
  platform_.inspector->tally(factors, room.results, room.workspace, stream_);
  scan.factors[0] = room.results;
  scan.factors[1] = room.results + factors.size() - 1;  // With `gram`, x is both.
}

std::vector<core::Tally> Comparator::tally(const std::vector<core::Scan>& scans, const Room& room) {
  std::vector<core::Tally> tallies(scans.size());
  if (scans.empty()) {
    platform_.device->synchronize(stream_);
    return tallies;
  }
  platform_.inspector->tally(scans, room.results + kFactors, room.workspace, stream_);
  platform_.device->copy(tallies.data(), room.results + kFactors, tallies.size() * sizeof(core::Tally),
                         stream_);
  return tallies;
}

core::Problem Comparator::dense(core::Problem problem) {
  if (!problem.op.has_slices()) return problem;
  std::vector<std::pair<core::PortInfo, core::Args*>> copies;
  std::vector<std::size_t> sizes;
  const std::vector<core::PortInfo> ports = core::ports(problem.op);
  for (const core::PortInfo& info : ports) {
    for (core::Args* side : {&problem.in, &problem.out, &problem.other}) {
      const bool used = side == &problem.in ? info.reads() : info.writes();
      if (info.slice.pitch == 0 || !used || (*side)[info.port] == nullptr) continue;
      copies.emplace_back(info, side);
      sizes.push_back(info.dense_bytes());
    }
  }
  const std::vector<void*> pieces = gathered_.carve(sizes);
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const auto& [info, side] = copies[i];
    copy_slice(*platform_.device, {pieces[i]}, {std::exchange((*side)[info.port], pieces[i]), info.slice},
               info.shape, info.dtype, stream_);
    if (!info.writes()) problem.out[info.port] = problem.other[info.port] = pieces[i];
  }
  problem.op.slices = {};
  return problem;
}

Finding Comparator::compare(core::Problem problem, Against against, const std::optional<Finding>& focus) {
  problem = dense(problem);
  Finding closest;
  for (const core::Problem& member : problems_of_members(problem)) {
    Finding finding = compare_member(member, against, focus);
    if (finding.failed()) return finding;
    if (finding.judged && finding.tally.share() >= closest.tally.share()) closest = std::move(finding);
  }
  return closest;
}

Finding Comparator::compare_member(core::Problem problem, Against against,
                                   const std::optional<Finding>& focus) {
  const core::Op& op = problem.op;
  const bool defined = against != Against::kItself && against != Against::kSameBits;
  const bool sampled = op.is_convolution() && defined && against != Against::kOtherRun;
  const std::int64_t samples = sampled ? sample_count(op) : 0;
  std::vector<Finding> findings = open_findings(problem, against);
  const Room room =
      make_room(findings.size(), defined ? samples + channel_sum_count(op) + row_sum_count(op) : 0);
  if (defined) take_sums(problem, room.sums + samples);

  std::vector<core::Scan> scans;
  for (const Finding& finding : findings) {
    core::Scan& scan =
        scans.emplace_back(core::Scan{problem, finding.port, element_count(finding.shape), finding.against});
    scan.problem.exact = problem.exact && finding.against != Against::kOtherRun;
    scan.most = brief_ && against != Against::kItself ? kBriefVisits : 0;
    if (scan.is_of_sums() && against == Against::kOtherRun) measure_factors(scan, room);
    if (!scan.is_of_sums() || !sampled) continue;
    scan.samples = std::min(samples, scan.count);
    scan.focus = focus && focus->port == scan.port ? focus->tally.worst_index : 0;
    scan.sample_sums = room.sums;
    platform_.inspector->sum_samples(scan, room.sums, stream_);
  }
  const std::vector<core::Tally> tallies = tally(scans, room);

  Finding closest;
  for (std::size_t i = 0; i < findings.size(); ++i) {
    Finding& finding = findings[i];
    finding.tally = tallies[i];
    finding.judged = finding.tally.count > 0;
    if (finding.failed()) return finding;
    if (finding.judged && finding.tally.share() >= closest.tally.share()) closest = finding;
  }
  return closest;
}

core::Tally Comparator::compare(const core::Difference& difference) {
  const Room room = make_room(1, 0);
  platform_.inspector->tally(difference, room.results, room.workspace, stream_);
  core::Tally tally;
  platform_.device->copy(&tally, room.results, sizeof(tally), stream_);
  return tally;
}

bool Comparator::inputs_are_finite(const core::Op& op, const core::Args& inputs) {
  const core::Problem given = dense({op, inputs});
  std::vector<core::Scan> scans;
  for (const core::PortInfo& info : core::ports(op)) {
    if (info.reads()) scans.push_back(measure(given.op, given.in, info));
  }
  return std::ranges::all_of(tally(scans, make_room(scans.size(), 0)),
                             [](const core::Tally& each) { return each.share() <= 1; });
}

}  // namespace twinfuse::compat
