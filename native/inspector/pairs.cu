// Two runs of a 16-bit convolution, and two masks, at the speed of memory. An element that is not plainly
// within its tolerance goes to the f64 definition, as it would in any other scan.
#include "native/common/pack.cuh"
#include "native/inspector/forms.cuh"

namespace twinfuse::native {
namespace {

using core::Columns;
using core::Scan;
using core::Tally;
using gpu::kThreads;

__device__ __noinline__ void judge_exactly(const Scan& scan, std::uint32_t i, Tally& tally) {
  const auto channels = static_cast<std::uint32_t>(core::summed_channels(scan.problem.op));
  const core::JudgeOfChannel<true, true, false> judge(scan, i % channels);
  judge.add(i / channels, judge.fetch(i / channels), tally);
}

// Those of the elements from `first` on whose bits are set.
__device__ void judge_exactly(const Scan& scan, std::uint32_t first, std::uint32_t bits, Tally& tally) {
  for (; bits != 0; bits &= bits - 1) judge_exactly(scan, first + __ffs(static_cast<int>(bits)) - 1, tally);
}

// Where no gate is in doubt, a channel's tolerance is linear in the size of the other run's value and of the
// addend.
struct Tolerance {
  float constant, per_value, per_addend;
};

__device__ __noinline__ Tolerance read_off_definition(const Scan& scan, std::uint32_t c) {
  const core::QuickChannel channel(scan.problem, c, {});
  const core::SumRounding rounding(scan.problem, scan.typical_term_size());
  const auto at = [&](double value, double addend) {
    core::Element element;
    element.z = element.old = addend;
    return 2 * core::before_gate(channel, element, value, rounding).tolerance;
  };
  const double step = fmax(rounding.size, 1.0), constant = at(0, 0);
  return {static_cast<float>(constant), static_cast<float>((at(step, 0) - constant) / step),
          static_cast<float>((at(0, step) - constant) / step)};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    convolution_pair_kernel(const __grid_constant__ Scan scan, const Columns packs, const void* addend,
                            Tally* tallies) {
  using P = Pack<T, kVector>;
  constexpr unsigned kInFlight = 2;
  const unsigned worker = blockIdx.x * kThreads + threadIdx.x, column = worker % packs.columns;
  // Threads that are a multiple of `distinct` apart share their channels.
  __shared__ Tolerance shared[kVector][kThreads];
  const unsigned distinct = min(packs.columns, unsigned{kThreads});
  for (unsigned slot = threadIdx.x; slot < distinct * kVector; slot += kThreads) {
    const unsigned thread = slot / kVector, i = slot % kVector;
    shared[i][thread] =
        read_off_definition(scan, (blockIdx.x * kThreads + thread) % packs.columns * kVector + i);
  }
  __syncthreads();
  Tally own;
  if (worker < packs.workers()) {
    const void *live = scan.problem.out[scan.port], *other = scan.problem.other[scan.port];
    const unsigned thread = threadIdx.x % distinct;
    float worst = -1;
    std::uint32_t worst_index = 0, count = 0;
    double ratio_squares = 0, difference_squares = 0, expected_squares = 0;
    for (unsigned row = worker / packs.columns; row < packs.rows; row += kInFlight * packs.lanes) {
      P values[kInFlight], others[kInFlight], addends[kInFlight] = {};
#pragma unroll
      for (unsigned u = 0; u < kInFlight; ++u) {
        const unsigned index = min(row + u * packs.lanes, packs.rows - 1) * packs.columns + column;
        values[u] = P::load(live, index);
        others[u] = P::load(other, index);
        if (addend != nullptr) addends[u] = P::load(addend, index);
      }
#pragma unroll
      for (unsigned u = 0; u < kInFlight; ++u) {
        if (row + u * packs.lanes >= packs.rows) break;
        const std::uint32_t first = ((row + u * packs.lanes) * packs.columns + column) * kVector;
        std::uint32_t unsettled = 0;
        float ratios = 0, differences = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          const Tolerance each = shared[i][thread];
          const float wanted = others[u][i], difference = fabsf(values[u][i] - wanted);
          const float tolerance =
              fmaf(fabsf(addends[u][i]), each.per_addend, fmaf(fabsf(wanted), each.per_value, each.constant));
          const float ratio = __fdividef(difference, tolerance);
          if (ratio < 0.99F && tolerance < 1e37F) {
            ratios = fmaf(ratio, ratio, ratios);
            differences = fmaf(difference, difference, differences);
            squares = fmaf(wanted, wanted, squares);
            worst_index = ratio > worst ? first + i : worst_index;
            worst = fmaxf(worst, ratio);
          } else {
            unsettled |= 1U << i;
          }
        }
        count += kVector - __popc(unsettled);
        ratio_squares += ratios;
        difference_squares += differences;
        expected_squares += squares;
        if (unsettled != 0) [[unlikely]]
          judge_exactly(scan, first, unsettled, own);
      }
    }
    Tally settled;
    if (count > 0) judge_exactly(scan, worst_index, settled);
    settled.count = count;
    settled.ratio_squares = ratio_squares;
    settled.difference_squares = difference_squares;
    settled.expected_squares = expected_squares;
    own.merge(settled);
  }
  write_block_tally(own, tallies + blockIdx.x);
}

__global__ void __launch_bounds__(kThreads, 2)
    mask_pair_kernel(const __grid_constant__ Scan scan, Tally* tallies) {
  const auto *live = scan.problem.out.as<std::uint32_t>(Port::kMask),
             *other = scan.problem.other.as<std::uint32_t>(Port::kMask);
  Tally own;
  std::uint32_t equal = 0, passing = 0;
  for (std::int64_t word = gpu::first_item(); word * 32 < scan.count; word += gpu::item_step()) {
    const std::uint32_t used = scan.count - word * 32 >= 32 ? ~0U : (1U << (scan.count - word * 32)) - 1;
    const std::uint32_t differing = (live[word] ^ other[word]) & used;
    equal += __popc(used & ~differing);
    passing += __popc(used & ~differing & other[word]);
    judge_exactly(scan, static_cast<std::uint32_t>(word * 32), differing, own);
  }
  own.count += equal;
  own.expected_squares += passing;
  write_block_tally(own, tallies + blockIdx.x);
}

}  // namespace

bool suits_pair_scan(const Scan& scan) {
  const core::Op& op = scan.problem.op;
  if (scan.against != core::Against::kOtherRun || !scan.goes_by_columns() || op.has_general_stages())
    return false;
  if (scan.port == Port::kMask) return op.gate() == core::Gate::kBits;
  // In far longer sums the tolerance has a floor, and is no longer linear.
  return scan.is_of_sums() && core::is_16_bit(core::port_dtype(op, scan.port)) &&
         core::summed_channels(op) % kVector == 0 && core::term_count(op) < 1 << 20;
}

int launch_pair_scan(const Scan& scan, Tally* tallies, Stream stream) {
  constexpr std::int64_t kRun = 4 * kFewestRows;
  const core::Problem& problem = scan.problem;
  unsigned blocks = gpu::blocks_for(scan.count / 32, kMostTallies);
  if (scan.port == Port::kMask) {
    gpu::launch_kernel(mask_pair_kernel, blocks, "The comparing kernel", stream, scan, tallies);
  } else {
    const std::int64_t channels = core::summed_channels(problem.op);
    // One wave of the two blocks that a multiprocessor holds.
    const Columns packs =
        Columns::shared_out(scan.count / channels, channels / kVector, kMostWorkers / 4, kRun);
    const core::Sources sources = core::sources_of(problem);
    const auto kernel = problem.op.dtype == DType::kF16 ? convolution_pair_kernel<__half>
                                                        : convolution_pair_kernel<__nv_bfloat16>;
    blocks = gpu::blocks_for(packs.workers());
    gpu::launch_kernel(kernel, blocks, "The comparing kernel", stream, scan, packs,
                       sources.z != nullptr ? sources.z : sources.old, tallies);
  }
  return static_cast<int>(blocks);
}

}  // namespace twinfuse::native
