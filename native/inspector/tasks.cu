// The inspector's loops over the elements of one tensor.
#include "native/inspector/forms.cuh"

namespace twinfuse::native {
namespace {

__global__ void __launch_bounds__(gpu::kThreads)
    difference_kernel(const __grid_constant__ core::Difference difference, core::Tally* tallies) {
  core::Tally own;
#pragma unroll 2
  for (std::int64_t i = gpu::first_item(); i < difference.elements; i += gpu::item_step())
    difference.add(i, own);
  write_block_tally(own, tallies + blockIdx.x);
}

}  // namespace

void launch_task(const core::ElementTask& task, Stream stream) {
  std::visit([stream](const auto& each) { gpu::for_each(each, "A kernel of the check", stream); }, task);
}

int launch_difference(const core::Difference& difference, core::Tally* tallies, Stream stream) {
  const unsigned blocks = gpu::blocks_for(difference.elements, kMostTallies);
  gpu::launch_kernel(difference_kernel, blocks, "The comparing kernel", stream, difference, tallies);
  return static_cast<int>(blocks);
}

}  // namespace twinfuse::native
