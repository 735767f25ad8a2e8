#include "native/inspector_forms.cuh"

namespace twinfuse::native {
namespace {

using core::Scan;
using core::Tally;
using gpu::kThreads;

__global__ void __launch_bounds__(kThreads) visits_kernel(const __grid_constant__ Scan scan, Tally* tallies) {
  Tally own;
  for (std::int64_t i = gpu::first_item(); i < scan.visits(); i += gpu::item_step())
    core::visit(scan, i, own);
  write_block_tally(own, tallies + blockIdx.x);
}

// These elements are long sums, whose loads overlap only if their types are known.
template <DType kType>
__global__ void __launch_bounds__(kThreads) gram_kernel(const __grid_constant__ Scan scan, Tally* tallies) {
  core::Problem problem = scan.problem;
  problem.op.dtype = kType;
  problem.op.half_scale = false;
  Tally own;
  for (std::int64_t i = gpu::first_item(); i < scan.visits(); i += gpu::item_step()) {
    const auto element = static_cast<int>(scan.element(i));
    core::judge_alone(scan, element, core::GramDefinition(problem)(scan.port, element), own);
  }
  write_block_tally(own, tallies + blockIdx.x);
}

__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ Parts parts, Tally* results) {
  Tally own;
  for (int i = threadIdx.x; i < parts.counts[blockIdx.x]; i += kThreads) own.merge(parts.of(blockIdx.x)[i]);
  write_block_tally(own, results + blockIdx.x);
}

}  // namespace

void launch_task(const core::TrialData& task, Stream stream) {
  gpu::for_each(task, "The trial data kernel", stream);
}

void launch_task(const core::BiasVariance& task, Stream stream) {
  gpu::for_each(task, "The planted fault's kernel", stream);
}

int launch_visits(const Scan& scan, Tally* tallies, Stream stream) {
  const core::Op& op = scan.problem.op;
  auto kernel = visits_kernel;
  if (op.is_gram() && scan.against != core::Against::kItself) {
    if (op.dtype == DType::kF16) kernel = gram_kernel<DType::kF16>;
    if (op.dtype == DType::kBF16) kernel = gram_kernel<DType::kBF16>;
  }
  const unsigned blocks = gpu::blocks_for(scan.visits(), kMostTallies);
  kernel<<<blocks, kThreads, 0, gpu::cuda_stream(stream)>>>(scan, tallies);
  gpu::check(cudaGetLastError(), "The comparing kernel");
  return static_cast<int>(blocks);
}

void launch_merge(const Parts& parts, Tally* results, Stream stream) {
  merge_kernel<<<parts.scans, kThreads, 0, gpu::cuda_stream(stream)>>>(parts, results);
  gpu::check(cudaGetLastError(), "The kernel that merges tallies");
}

}  // namespace twinfuse::native
