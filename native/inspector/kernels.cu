#include "native/inspector/forms.cuh"

namespace twinfuse::native {
namespace {

using core::Scan;
using core::Tally;
using gpu::kThreads;

__global__ void __launch_bounds__(kThreads) visits_kernel(const __grid_constant__ Visits visits) {
  const Scan& scan = visits.scans[blockIdx.y];
  if (blockIdx.x > 0 && blockIdx.x * kThreads >= scan.visits()) return;
  Tally own;
  for (std::int64_t i = gpu::first_item(); i < scan.visits(); i += gpu::item_step())
    core::visit(scan, i, own);
  write_block_tally(own, visits.tallies[blockIdx.y] + blockIdx.x);
}

// These elements are long sums, whose loads overlap only if their types are known.
template <DType kType>
__global__ void __launch_bounds__(kThreads) gram_kernel(const __grid_constant__ Visits visits) {
  const Scan& scan = visits.scans[blockIdx.y];
  if (blockIdx.x > 0 && blockIdx.x * kThreads >= scan.visits()) return;
  core::Problem problem = scan.problem;
  problem.op.dtype = kType;
  problem.op.half_scale = false;
  Tally own;
  for (std::int64_t i = gpu::first_item(); i < scan.visits(); i += gpu::item_step()) {
    const auto element = static_cast<int>(scan.element(i));
    core::judge_alone(scan, element, core::GramDefinition(problem)(scan.port, element), own);
  }
  write_block_tally(own, visits.tallies[blockIdx.y] + blockIdx.x);
}

__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ Parts parts, Tally* results) {
  Tally own;
  for (int i = threadIdx.x; i < parts.counts[blockIdx.x]; i += kThreads) own.merge(parts.of(blockIdx.x)[i]);
  write_block_tally(own, results + blockIdx.x);
}

}  // namespace

int add_scan(Visits& visits, const Scan& scan, Tally* tallies) {
  visits.tallies[visits.count] = tallies;
  visits.scans[visits.count++] = scan;
  return static_cast<int>(gpu::blocks_for(scan.visits(), kMostTallies));
}

void launch_visits(const Visits& visits, Stream stream) {
  const std::span scans(visits.scans, visits.count);
  const auto all_gram = [&](DType dtype) {
    return std::ranges::all_of(scans, [&](const Scan& scan) {
      return scan.problem.op.is_gram() && scan.problem.op.dtype == dtype &&
             scan.against != core::Against::kItself;
    });
  };
  auto kernel = visits_kernel;
  if (all_gram(DType::kF16)) kernel = gram_kernel<DType::kF16>;
  if (all_gram(DType::kBF16)) kernel = gram_kernel<DType::kBF16>;
  std::int64_t most = 0;
  for (const Scan& scan : scans) most = std::max(most, scan.visits());
  gpu::launch_kernel(kernel, dim3(gpu::blocks_for(most, kMostTallies), visits.count), "The comparing kernel",
                     stream, visits);
}

void launch_merge(const Parts& parts, Tally* results, Stream stream) {
  gpu::launch_kernel(merge_kernel, parts.scans, "The kernel that merges tallies", stream, parts, results);
}

}  // namespace twinfuse::native
