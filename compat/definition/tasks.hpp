// The loops that an Inspector runs, each as its body.
#pragma once

#include "compat/definition/columns.hpp"
#include "compat/definition/scan.hpp"

namespace twinfuse::core {

// Judges the elements of one channel, for a port that lies_in_channels. A kernel that is made for one kind of
// op leaves out the parts that it cannot reach.
template <bool kMayConvolve, bool kMayBeTailGrad, bool kMayBeGeneral>
class JudgeOfChannel {
 public:
  using Task = Scan;
  struct Fetched {
    RawElement operands;
    Raw value = 0, other = 0;
    MaskBit bit = {}, other_bit = {};
  };
  static constexpr int kBatch = 2;

  TWINFUSE_PORTABLE JudgeOfChannel(const Scan& scan, std::uint32_t c)
      : scan_(scan), channel_(scan.problem, c, sources_of(scan.problem)) {
    if (kMayConvolve) rounding_ = SumRounding(scan.problem, scan.typical_term_size());
    if (kMayBeTailGrad && scan.problem.op.kind == OpKind::kTailGrad && scan.problem.sums != nullptr)
      means_ = gradient_means(scan.problem, c);
  }

  TWINFUSE_PORTABLE Fetched fetch(std::uint32_t row) const {
    const Problem& problem = scan_.problem;
    const Port port = scan_.port;
    Fetched fetched{channel_.fetch(row)};
    if (port == Port::kMask) {
      fetched.bit = channel_.fetch_bit(problem.out[Port::kMask], row);
      if (scan_.paired()) fetched.other_bit = channel_.fetch_bit(problem.other[Port::kMask], row);
      if (masks_two_convolutions()) fetched.other = channel_.fetch(problem.other[Port::kY], row);
    } else {
      fetched.value = load_raw(problem.out[port], dtype(), channel_.index(row));
      if (scan_.paired()) fetched.other = load_raw(problem.other[port], dtype(), channel_.index(row));
    }
    return fetched;
  }

  TWINFUSE_PORTABLE void add(std::uint32_t row, const Fetched& fetched, Tally& tally) const {
    const Element at = channel_.element(row, fetched.operands);
    const double value = observed(row, fetched.value, fetched.bit);
    const double other = scan_.paired() ? observed(row, fetched.other, fetched.other_bit) : 0;
    Expected wanted = kMayConvolve && scan_.is_of_sums()
                          ? convolution_result(channel_, at, other, rounding_)
                          : expected_in_channel(channel_, scan_.port, at, means_);
    // A convolution's mask follows its y, which two runs may round to different sides of zero.
    if (masks_two_convolutions() && (widen(fetched.other, channel_.op.dtype) <= 0) != (wanted.value == 0))
      wanted.tolerance = 4;
    scan_.judge(channel_.index(row), value, other, wanted, tally);
  }

  // For an element of a convolution whose terms have been summed.
  TWINFUSE_PORTABLE void add_sample(std::uint32_t row, const ChannelSums& sums, Tally& tally) const {
    const Fetched fetched = fetch(row);
    SumRounding rounding(scan_.problem, sqrt(sums.slots[ChannelSums::kSecond]));
    rounding.one_way = one_way_rounding(scan_.problem, sums);
    const Expected wanted = convolution_result(channel_, channel_.element(row, fetched.operands),
                                               sums.slots[ChannelSums::kFirst], rounding);
    scan_.judge(channel_.index(row), widen(fetched.value, dtype()), 0, wanted, tally);
  }

 private:
  TWINFUSE_PORTABLE DType dtype() const { return port_dtype(channel_.op, scan_.port); }

  TWINFUSE_PORTABLE bool masks_two_convolutions() const {
    return scan_.against == Against::kOtherRun && scan_.port == Port::kMask && channel_.op.is_convolution();
  }

  // A mask is compared as one value an element.
  TWINFUSE_PORTABLE double observed(std::uint32_t row, Raw raw, MaskBit bit) const {
    if (scan_.port == Port::kMask) return channel_.passes(bit) ? 1 : 0;
    if (scan_.port == Port::kArgmax && channel_.op.prologue.affine)
      return value_at_tap(channel_, row, static_cast<int>(raw));
    return widen(raw, dtype());
  }

  const Scan& scan_;
  ChannelFor<kMayBeGeneral> channel_;
  SumRounding rounding_;
  GradientMeans means_;
};

using ChannelJudge = JudgeOfChannel<true, true, true>;

// For the other ports.
TWINFUSE_PORTABLE void judge_alone(const Scan& scan, std::uint32_t i, Expected defined, Tally& tally) {
  const Problem& problem = scan.problem;
  const double other = scan.paired() ? observed(problem, problem.other, scan.port, i) : 0;
  scan.judge(i, observed(problem, problem.out, scan.port, i), other, defined, tally);
}

// One visit of a scan that does not go by columns.
TWINFUSE_PORTABLE void visit(const Scan& scan, std::int64_t number, Tally& tally) {
  const Problem& problem = scan.problem;
  const auto i = static_cast<std::uint32_t>(scan.element(number));
  if (scan.against == Against::kItself) {
    const bool activated = scan.port == Port::kX && problem.op.prologue.affine;
    const double value =
        activated ? after_prologue(problem, i, i % problem.op.shape.c) : problem.output(scan.port, i);
    scan.judge(i, value, 0, {}, tally);
  } else if (lies_in_channels(problem.op, scan.port)) {
    const auto channels = static_cast<std::uint32_t>(summed_channels(problem.op));
    const ChannelJudge judge(scan, i % channels);
    if (scan.samples > 0) return judge.add_sample(i / channels, scan.sample_sums[number], tally);
    judge.add(i / channels, judge.fetch(i / channels), tally);
  } else {
    judge_alone(scan, i, scan.against == Against::kSameBits ? Expected{} : expected(problem, scan.port, i),
                tally);
  }
}

// The terms of one of a scan's samples: their sum, and that of their squares.
class SampleTerms {
 public:
  using Task = Scan;
  using Fetched = double;
  static constexpr int kBatch = 2;

  TWINFUSE_PORTABLE SampleTerms(const Scan& scan, std::uint32_t sample)
      : terms_(scan.problem, scan.element(sample)) {}

  TWINFUSE_PORTABLE double fetch(std::uint32_t term) const { return terms_(static_cast<int>(term)); }

  TWINFUSE_PORTABLE static void add(std::uint32_t /*term*/, double product, ChannelSums& sums) {
    sums.slots[ChannelSums::kFirst] += product;
    sums.slots[ChannelSums::kSecond] += product * product;
  }

 private:
  ConvolutionTerms terms_;
};

// For terms that each come from another row. A worker takes a stretch of rows, as a kernel's partial sum
// does.
struct InStretches {
  TWINFUSE_PORTABLE static void end_stretch(ChannelSums& sums) {
    sums.slots[ChannelSums::kFirstSize] =
        fabs(sums.slots[ChannelSums::kFirst]) - sqrt(sums.slots[ChannelSums::kSecond]);
  }
};

struct RowSampleTerms : SampleTerms, InStretches {
  TWINFUSE_PORTABLE RowSampleTerms(const Scan& scan, std::uint32_t sample) : SampleTerms(scan, sample) {}
};

// The same where each term multiplies two elements of one row.
class RowProductTerms : public InStretches {
 public:
  using Task = Scan;
  struct Fetched {
    Raw x = 0, dy = 0;
  };
  static constexpr int kBatch = 4;

  static bool suits(const Op& op) {
    return sums_over_rows(op) && op.shape.is_pointwise() && op.prologue == Prologue{};
  }

  TWINFUSE_PORTABLE RowProductTerms(const Scan& scan, std::uint32_t sample)
      : op_(scan.problem.op),
        x_(scan.problem.in[Port::kX]),
        dy_(op_.gram ? x_ : scan.problem.in[Port::kDy]),
        c_(static_cast<std::uint32_t>(scan.element(sample) % op_.shape.c)),
        k_(static_cast<std::uint32_t>(scan.element(sample) / op_.shape.c)) {}

  TWINFUSE_PORTABLE Fetched fetch(std::uint32_t row) const {
    return {load_raw(x_, op_.dtype, row * static_cast<std::uint32_t>(op_.shape.c) + c_),
            load_raw(dy_, op_.dtype, row * static_cast<std::uint32_t>(op_.shape.k) + k_)};
  }

  TWINFUSE_PORTABLE void add(std::uint32_t row, Fetched fetched, ChannelSums& sums) const {
    SampleTerms::add(row, widen(fetched.x, op_.dtype) * widen(fetched.dy, op_.dtype), sums);
  }

 private:
  const Op& op_;
  const void *x_, *dy_;
  std::uint32_t c_, k_;
};

}  // namespace twinfuse::core
