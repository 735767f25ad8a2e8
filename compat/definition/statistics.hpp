// Batch statistics, and what finalizing makes of them.
#pragma once

#include "compat/definition/channel.hpp"

namespace twinfuse::core {

TWINFUSE_PORTABLE bool takes_statistics(const Op& op) {
  return op.kind == OpKind::kStats || op.kind == OpKind::kNorm ||
         (op.kind == OpKind::kConvForward && op.moments() != Moments::kNone);
}

// A convolution's statistics are judged against the output that it wrote, which is judged on its own.
TWINFUSE_PORTABLE double summed_value(const Problem& problem, std::int64_t i) {
  return problem.op.kind == OpKind::kConvForward ? problem.output(Port::kY, i) : problem.input(Port::kX, i);
}

// The terms of one channel's statistics.
class StatisticsTerms {
 public:
  using Task = Problem;
  using Fetched = Raw;
  static constexpr int kBatch = 8;

  TWINFUSE_PORTABLE StatisticsTerms(const Problem& problem, std::uint32_t c)
      : channel_(problem, c, sources_of(problem)), first_(summed_value(problem, c)) {}

  TWINFUSE_PORTABLE Raw fetch(std::uint32_t row) const { return channel_.fetch(channel_.sources.x, row); }

  TWINFUSE_PORTABLE void add(std::uint32_t /*row*/, Raw raw, ChannelSums& sums) const {
    const double shifted = widen(raw, channel_.op.dtype) - first_;
    sums.slots[ChannelSums::kFirst] += shifted;
    sums.slots[ChannelSums::kSecond] += shifted * shifted;
  }

 private:
  Channel channel_;
  double first_;
};

struct Statistics {
  Expected mean;
  Expected variance;  // Biased.
};

TWINFUSE_PORTABLE Statistics batch_statistics(const Problem& problem, std::int64_t c) {
  const Op& op = problem.op;
  const auto rows = static_cast<double>(summed_rows(op));
  const double offset = problem.sums[c].slots[ChannelSums::kFirst] / rows;
  const double mean = summed_value(problem, c) + offset;
  const double variance = relu(problem.sums[c].slots[ChannelSums::kSecond] / rows - offset * offset);
  const double deviation = sqrt(variance), rms = sqrt(variance + mean * mean);
  const double chain = chain_length(problem), adding = (512 + chain) * problem.math_unit();
  // A pivot that is an outlier makes every term of its chain as large as its own.
  const double squaring =
      adding + (op.moments() == Moments::kRaw ? 0 : chain * chain / 4 * problem.math_unit());
  // How far each value may be from the one summed.
  const bool unrounded = op.kind == OpKind::kConvForward && !problem.exact;
  const double moved = unrounded ? problem.storage(rms) : 16 * problem.math_unit() * rms;
  const double cancelled = op.moments() == Moments::kRaw ? rms : deviation;
  // The definition's own sums are about the first value, which may be an outlier.
  const double own = 0x1p-40 * fabs(offset), floor = smallest(DType::kF32);
  return {{mean, moved + adding * cancelled + own + floor},
          {variance,
           moved * (2 * deviation + moved) + squaring * cancelled * cancelled + own * fabs(offset) + floor}};
}

// The statistics that the ports moment1 and moment2 of `args` stand for.
TWINFUSE_PORTABLE Statistics stored_statistics(const Problem& problem, const Args& args, std::int64_t c) {
  const Op& op = problem.op;
  const auto rows = static_cast<double>(summed_rows(op));
  const double first = load(args[Port::kMoment1], op.stat_dtype(), c);
  const double second = load(args[Port::kMoment2], op.stat_dtype(), c) / rows;
  const double mean = op.moments() == Moments::kRaw ? first / rows : first;
  return {{mean, 8 * problem.math_unit() * fabs(mean)},
          {op.moments() == Moments::kRaw ? second - mean * mean : second, 16 * problem.math_unit() * second}};
}

// One per-channel output of kFinalize or kNorm.
TWINFUSE_PORTABLE Expected finalized(const Problem& problem, Port port, std::int64_t c) {
  const Op& op = problem.op;
  const double math = 8 * problem.math_unit(), floor = smallest(DType::kF32);
  Statistics stats{{problem.input(Port::kRunningMean, c)}, {problem.input(Port::kRunningVar, c)}};
  if (op.mode == Mode::kTrain) {
    stats =
        op.kind == OpKind::kNorm ? batch_statistics(problem, c) : stored_statistics(problem, problem.in, c);
    stats.variance.value = relu(stats.variance.value);
  }
  if (port == Port::kMean) return {stats.mean.value, stats.mean.tolerance + floor};
  if (port == Port::kRunningMean || port == Port::kRunningVar) {
    const auto rows = static_cast<double>(op.shape.rows());
    const Expected fresh = port == Port::kRunningMean ? stats.mean : stats.variance;
    const double weight = op.momentum * (port == Port::kRunningVar ? rows / (rows - 1) : 1);
    const double old = problem.input(port, c);
    const double shift =
        op.prologue.shifted && port == Port::kRunningMean ? problem.input(Port::kShift, c) : 0;
    return {
        (1 - op.momentum) * old + weight * (fresh.value + shift),
        math * (fabs(old) + weight * (fabs(fresh.value) + fabs(shift))) + weight * fresh.tolerance + floor};
  }
  const double invstd = 1 / sqrt(stats.variance.value + op.eps);
  const double relative = 2 * math + stats.variance.tolerance * invstd * invstd / 2;
  if (port == Port::kInvStd) return {invstd, relative * invstd};

  const double narrow = op.half_scale ? 4 * unit_roundoff(DType::kF16) : math;
  const double lost = 4 * smallest(op.scale_dtype());
  const double scale =
      problem.input(Port::kGamma, c) * (is_constant(op.prologue.moments, stats.variance.value) ? 0 : invstd);
  const double shift = stats.mean.value * scale;
  if (port == Port::kScale) return {scale, (relative + narrow) * fabs(scale) + lost};
  const double beta = problem.input(Port::kBeta, c);
  return {beta - shift, (relative + narrow) * fabs(shift) + narrow * fabs(beta) + lost};
}

}  // namespace twinfuse::core
