// Which elements of a port are visited, and what they are held against.
#pragma once

#include "compat/definition/convolution.hpp"
#include "compat/definition/expected.hpp"
#include "compat/definition/tally.hpp"

namespace twinfuse::core {

enum class Against {
  kDefinition,
  kNonFinite,  // Only this: where the definition gives a NaN or Inf, so must the run.
  kOtherRun,   // With twice the tolerance, since both runs round.
  kSameBits,   // The other run, exactly.
  kItself,     // Fails on a NaN or Inf, which is what an unwritten element holds. Also measures the tensor.
};

struct Scan {
  Problem problem = {};
  Port port = Port::kY;
  std::int64_t count = 0;
  Against against = Against::kDefinition;
  // If not zero, a larger tensor is visited only at scattered places and, unless it is measured, at its ends.
  std::int64_t most = 0;
  // For two runs of a convolution: the measures of its two factors, on the device.
  const Tally* factors[2] = {};
  // A convolution is too costly to define in full. If `samples` is not zero, only so many elements are
  // visited, `focus` among them, and `sample_sums` holds the sums of their terms.
  std::int64_t samples = 0;
  std::int64_t focus = 0;
  const ChannelSums* sample_sums = nullptr;

  TWINFUSE_PORTABLE bool paired() const {
    return against == Against::kOtherRun || against == Against::kSameBits;
  }

  TWINFUSE_PORTABLE bool is_of_sums() const {
    return problem.op.is_convolution() && port == convolution_output(problem.op);
  }

  TWINFUSE_PORTABLE std::int64_t visits() const {
    if (samples > 0) return samples;
    return most > 0 && most < count ? most : count;
  }

  // Whether it is a loop of ChannelJudge over all the port's channels, rather than one of visit().
  bool goes_by_columns() const {
    return samples == 0 && visits() == count &&
           (against == Against::kItself ? is_of_sums() : lies_in_channels(problem.op, port));
  }

  TWINFUSE_PORTABLE std::int64_t element(std::int64_t visit) const {
    if (visits() == count) return visit;
    if (samples > 0) return sample(visit);
    if (against != Against::kItself && visit < most / 2)
      return visit < most / 4 ? visit : count - most / 2 + visit;
    return static_cast<std::int64_t>(mix(static_cast<std::uint64_t>(visit)) >> 1) % count;
  }

  // The root of the summed squares of one element's terms, were both factors the same everywhere.
  TWINFUSE_PORTABLE double typical_term_size() const {
    if (!problem.op.is_convolution() || factors[0] == nullptr) return 0;
    return sqrt(static_cast<double>(term_count(problem.op)) *
                (factors[0]->expected_squares / factors[0]->count) *
                (factors[1]->expected_squares / factors[1]->count));
  }

  TWINFUSE_PORTABLE void judge(std::uint32_t i, double value, double other, Expected defined,
                               Tally& tally) const {
    Expected wanted = defined;
    if (against == Against::kOtherRun) {
      wanted = {other, 2 * defined.tolerance};
    } else if (against == Against::kSameBits) {
      wanted = {other};
    } else if (against == Against::kItself) {
      wanted = {is_finite(value) ? value : 0};
    } else if (against == Against::kNonFinite && is_finite(defined.value)) {
      return;
    }
    tally.add(i, value, wanted, port_dtype(problem.op, port));
  }

 private:
  // Favours the first and last position of each axis, where padding and partial tiles go wrong.
  TWINFUSE_PORTABLE std::int64_t sample(std::int64_t number) const {
    if (number < 3) return number == 0 ? focus : (number - 1) * (count - 1);
    const Index4 extents = convolution_extents(problem.op);
    std::int64_t index = 0;
    for (int axis = 0; axis < 4; ++axis) {
      const std::uint64_t bits = mix(static_cast<std::uint64_t>(number * 4 + axis));
      const std::int64_t extent = extents.at[axis], anywhere = static_cast<std::int64_t>(bits >> 8) % extent;
      const std::uint64_t pick = bits % (axis == 1 || axis == 2 ? 4 : 8);
      index = index * extent + (pick > 1 ? anywhere : static_cast<std::int64_t>(pick) * (extent - 1));
    }
    return index;
  }
};

}  // namespace twinfuse::core
