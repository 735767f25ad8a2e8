#include "compat/comparator.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace twinfuse::compat {
namespace {

using core::Against;
using core::Port;

constexpr std::int64_t kFewestSamples = 96, kMostSamples = 16384;
constexpr std::int64_t kBriefDivisor = 16, kBriefVisits = 1 << 16;

// A NaN or Inf has to reach these. Whether it also reaches, say, invstd depends on how a kernel clamps.
bool carries_non_finite(Port port) {
  return port <= Port::kDw || port == Port::kBias || port == Port::kMoment1 || port == Port::kMean ||
         port == Port::kDGamma || port == Port::kDBeta || port == Port::kProducts || port == Port::kSums;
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

core::Tally Comparator::measure(const core::Problem& problem, const core::PortInfo& input) {
  const core::Scan scan{
      {problem.op, problem.in, problem.in}, input.port, element_count(input.shape), Against::kItself};
  return platform_.inspector->tally(scan, stream_);
}

// The root of the summed squares of one element's terms, were both factors the same everywhere.
double Comparator::typical_term_size(const core::Problem& problem) {
  auto squares = static_cast<double>(core::term_count(problem.op));
  for (const core::PortInfo& info : core::ports(problem.op)) {
    const bool factor = info.port == Port::kW || info.port == Port::kDy ||
                        (info.port == Port::kX && problem.op.kind != core::OpKind::kDataGrad);
    if (!factor) continue;
    const core::Tally measured = measure(problem, info);
    squares *= std::pow(measured.expected_squares / measured.count, problem.op.gram ? 2 : 1);
  }
  return std::sqrt(squares);
}

core::Tally Comparator::tally(core::Scan scan, std::int64_t focus) {
  core::Inspector& inspector = *platform_.inspector;
  const core::Op& op = scan.problem.op;
  scan.most = brief_ && scan.against != Against::kItself ? kBriefVisits : 0;
  if (op.is_convolution() && scan.port == core::convolution_output(op)) {
    if (scan.against == Against::kOtherRun) scan.term_size = typical_term_size(scan.problem);
    if (scan.against == Against::kDefinition || scan.against == Against::kNonFinite) {
      const std::int64_t samples =
          std::max(kFewestSamples, std::min(inspector.term_budget() / core::term_count(op), kMostSamples) /
                                       (brief_ ? kBriefDivisor : 1));
      return inspector.tally(core::Sampling{scan, std::min(samples, scan.count), focus}, stream_);
    }
  }
  return inspector.tally(scan, stream_);
}

void Comparator::take_sums(core::Problem& problem) {
  const core::Op& op = problem.op;
  const std::int64_t channels =
      core::takes_statistics(op) || core::takes_gradient_sums(op) ? core::summed_channels(op) : 0;
  const std::int64_t rows = op.is_layer_norm() ? op.shape.rows() : 0;
  if (channels + rows == 0) return;
  const std::size_t bytes = (channels + rows) * sizeof(core::ChannelSums);
  auto* sums = static_cast<core::ChannelSums*>(sums_.take(bytes));
  platform_.device->fill(sums, 0, bytes, stream_);
  if (channels > 0) platform_.inspector->sum_channels(problem, sums, stream_);
  problem.by_rows = true;
  if (rows > 0) platform_.inspector->sum_channels(problem, sums + channels, stream_);
  problem.sums = sums;
  problem.row_sums = sums + channels;
}

Finding Comparator::compare(core::Problem problem, Against against, const std::optional<Finding>& focus) {
  const core::Op& op = problem.op;
  const bool defined = against != Against::kItself && against != Against::kSameBits;
  if (defined) take_sums(problem);
  Finding closest;
  for (const core::PortInfo& info : core::ports(op)) {
    if (!info.writes() || (against == Against::kNonFinite && !carries_non_finite(info.port))) continue;
    if (against == Against::kItself && !core::is_floating(info.dtype)) continue;
    const core::Geometry masked = op.kind == core::OpKind::kConvForward ? op.shape.output() : op.shape;
    Finding finding{info.port, info.port == Port::kMask ? masked.input_shape() : info.shape};
    finding.tally = tally({problem, info.port, element_count(finding.shape), against},
                          focus && focus->port == info.port ? focus->tally.worst_index : 0);
    finding.judged = finding.tally.count > 0;
    if (finding.failed()) return finding;
    if (finding.judged && finding.tally.share() >= closest.tally.share()) closest = finding;
  }
  return closest;
}

bool Comparator::inputs_are_finite(const core::Op& op, const core::Args& inputs) {
  return std::ranges::all_of(core::ports(op), [&](const core::PortInfo& info) {
    return !info.reads() || measure({op, inputs}, info).share() <= 1;
  });
}

}  // namespace twinfuse::compat
