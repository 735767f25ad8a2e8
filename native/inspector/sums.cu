// The f64 sums that the definition builds on.
#include "native/common/warp_sums.cuh"
#include "native/inspector/forms.cuh"

namespace twinfuse::native {
namespace {

using core::ChannelSums;
using core::Columns;
using core::OpKind;
using gpu::kThreads;

constexpr int kWarp = 32;

__device__ core::Op& op_of(core::Problem& problem) { return problem.op; }
__device__ core::Op& op_of(core::Scan& scan) { return scan.problem.op; }

// The order of the atomics moves a sum by f64's rounding only.
template <class Body, auto kType, auto kKind, bool kUsualPool>
__global__ void __launch_bounds__(kThreads, 3)
    sums_kernel(const __grid_constant__ typename Body::Task given, const Columns columns, ChannelSums* sums) {
  __shared__ double parts[ChannelSums::kSlots][kThreads];
  typename Body::Task task = given;
  fix<kType>(op_of(task).dtype);
  fix<kKind>(op_of(task).kind);
  fix_pool<kUsualPool>(op_of(task));
  const unsigned worker = blockIdx.x * kThreads + threadIdx.x;
  ChannelSums own;
  if (worker < columns.workers()) columns.walk<Body>(is_fixed<kType> ? task : given, worker, own);
#pragma unroll
  for (int slot = 0; slot < ChannelSums::kSlots; ++slot) parts[slot][threadIdx.x] = own.slots[slot];
  __syncthreads();
  // Threads that are a multiple of `columns` apart share a column.
  if (threadIdx.x >= columns.columns) return;
#pragma unroll 1
  for (int slot = 0; slot < ChannelSums::kSlots; ++slot) {
    double sum = 0;
#pragma unroll 1
    for (unsigned thread = threadIdx.x; thread < kThreads; thread += columns.columns)
      sum += parts[slot][thread];
    if (sum != 0) atomicAdd(&sums[worker % columns.columns].slots[slot], sum);
  }
}

// Where a sample's terms lie side by side, a warp shares them.
__global__ void __launch_bounds__(kThreads)
    warp_samples_kernel(const __grid_constant__ core::Scan scan, const Columns samples, ChannelSums* sums) {
  const unsigned sample = (blockIdx.x * kThreads + threadIdx.x) / kWarp, lane = threadIdx.x % kWarp;
  if (sample >= samples.columns) return;
  ChannelSums own;
  samples.walk<core::SampleTerms>(scan, lane * samples.columns + sample, own);
#pragma unroll
  for (int slot = ChannelSums::kFirst; slot <= ChannelSums::kSecond; ++slot) {
    const double sum = warp_sum(own.slots[slot]);
    if (lane == 0) sums[sample].slots[slot] = sum;
  }
}

template <class Body, auto kType = kAny, auto kKind = kAny, bool kUsualPool = false>
void launch(const typename Body::Task& task, std::int64_t rows, std::int64_t count, ChannelSums* sums,
            Stream stream) {
  const Columns columns = Columns::shared_out(rows, count, kMostWorkers * 3 / 4, 2 * kFewestRows);
  const unsigned blocks = (columns.workers() + kThreads - 1) / kThreads;
  gpu::launch_kernel(sums_kernel<Body, kType, kKind, kUsualPool>, blocks, "The kernel that sums in f64",
                     stream, task, columns, sums);
}

template <class Body, auto kKind = kAny, bool kUsualPool = false>
void launch_typed(DType dtype, const typename Body::Task& task, std::int64_t rows, std::int64_t count,
                  ChannelSums* sums, Stream stream) {
  if (dtype == DType::kF16)
    return launch<Body, DType::kF16, kKind, kUsualPool>(task, rows, count, sums, stream);
  if (dtype == DType::kBF16)
    return launch<Body, DType::kBF16, kKind, kUsualPool>(task, rows, count, sums, stream);
  launch<Body>(task, rows, count, sums, stream);
}

}  // namespace

void launch_channel_sums(const core::Problem& problem, ChannelSums* sums, Stream stream) {
  using GradientTerms = core::TermsOfGradient<false>;
  const core::Op& op = problem.op;
  const std::int64_t rows = core::summed_rows(op), channels = core::summed_channels(op);
  decltype(&launch_typed<core::StatisticsTerms>) typed = nullptr;
  if (core::takes_statistics(op)) typed = launch_typed<core::StatisticsTerms>;
  if (op.kind == OpKind::kProducts) typed = launch_typed<GradientTerms, OpKind::kProducts>;
  if (op.kind == OpKind::kDataGrad) typed = launch_typed<GradientTerms, OpKind::kDataGrad>;
  if (op.kind == OpKind::kActivationGrad) typed = launch_typed<GradientTerms, OpKind::kActivationGrad>;
  if (op.kind == OpKind::kTailGrad) typed = launch_typed<GradientTerms, OpKind::kTailGrad>;
  if (op.kind == OpKind::kBnSums) typed = launch_typed<GradientTerms, OpKind::kBnSums>;
  // kBnSums has the same terms.
  if (has_usual_pool(op)) typed = launch_typed<GradientTerms, OpKind::kTailGrad, true>;
  // A data gradient's sums are of what it wrote, whatever its stages.
  if (typed == nullptr || (op.family() == core::Family::kNormGradient && op.has_general_stages()))
    return launch<core::GradientTerms>(problem, rows, channels, sums, stream);
  typed(op.dtype, problem, rows, channels, sums, stream);
}

void launch_row_sums(const core::Problem& problem, ChannelSums* sums, Stream stream) {
  launch<core::RowTerms>(problem, problem.op.shape.c, problem.op.shape.rows(), sums, stream);
}

void launch_sample_sums(const core::Scan& scan, ChannelSums* sums, Stream stream) {
  const core::Op& op = scan.problem.op;
  const std::int64_t terms = core::term_count(op);
  // All samples go down the rows together, so that a row is read from memory once.
  if (core::RowProductTerms::suits(op))
    return launch_typed<core::RowProductTerms>(op.dtype, scan, terms, scan.samples, sums, stream);
  if (core::sums_over_rows(op)) return launch<core::RowSampleTerms>(scan, terms, scan.samples, sums, stream);
  const Columns columns{static_cast<std::uint32_t>(terms), static_cast<std::uint32_t>(scan.samples), kWarp};
  const unsigned blocks = (columns.workers() + kThreads - 1) / kThreads;
  gpu::launch_kernel(warp_samples_kernel, blocks, "The sampling kernel", stream, scan, columns, sums);
}

}  // namespace twinfuse::native
