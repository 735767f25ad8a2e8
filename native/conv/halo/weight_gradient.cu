// Each warp holds its job's part of the filter's gradient in registers, over all of its block's tiles.
#include "native/conv/halo/tiles.cuh"

namespace twinfuse::native::halo {
namespace {

template <class T, int kJobPairs, int kPacks>
class Gradient {
 public:
  __device__ Gradient(const Layout& layout, const Job& job) : layout_(layout), job_(job) {
#pragma unroll
    for (int i = 0; i < kJobPairs; ++i) {
      const unsigned both = layout.pair_offsets[min(job.down * kJobPairs + i, layout.pairs - 1)];
      offsets_[i] = job.bundle * layout.source.bundle_packs + (both >> (lane() & 8) * 2 & 0xffffU);
    }
  }

  // Of 16 cells.
  __device__ __forceinline__ void add(const uint4* x, const uint4* dy, const std::uint16_t* places,
                                      int first_cell) {
    x += places[first_cell + lane() / 16 * 8 + lane() % 8];
    dy += (first_cell + lane() % 16) * layout_.target.across.pitch +
          job_.bundle * layout_.target.bundle_packs + job_.first_pack;
    uint2 gradients[kPacks];
#pragma unroll
    for (int j = 0; j < kPacks; ++j) gradients[j] = load_two_transposed(dy + j);
#pragma unroll
    for (int i = 0; i < kJobPairs; ++i) {
      const uint4 values = load_four_transposed(x + offsets_[i]);
#pragma unroll
      for (int j = 0; j < kPacks; ++j) multiply_add<T>(sums_[i][j], values, gradients[j]);
    }
  }

  // Products of channels from different groups are dropped.
  __device__ __forceinline__ void store(float* gradient) const {
    const int bundle = blockIdx.y * layout_.slab_bundles + job_.bundle;
    const unsigned first_k =
        (bundle * layout_.target.bundle_packs + job_.first_pack) * kVector + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * kJobPairs; ++i) {
      if (job_.down * kJobPairs + i / 2 >= layout_.pairs) break;
      const Chunk chunk = layout_.chunks[job_.down * 2 * kJobPairs + i];
      const unsigned c = (bundle * layout_.source.bundle_packs + chunk.pack) * kVector + lane() / 4;
#pragma unroll
      for (int j = 0; j < 2 * kPacks; ++j) {
        const int index = filter_index(layout_, c, first_k + j / 2 * kVector + j % 2, chunk.tap);
        if (index >= 0) gradient[index] = sums_[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  const Layout& layout_;
  Job job_;
  int offsets_[kJobPairs];
  float sums_[kJobPairs][kPacks][4] = {};
};

template <class T, int kJobPairs, int kPacks>
__global__ void __launch_bounds__(gpu::kThreads, 2)
    weight_gradient_kernel(const __grid_constant__ Work work) {
  const Layout& layout = work.layout;
  const Launch& launch = work.launch;
  const auto x = [&](int turn) { return shared_packs() + (turn & (layout.stages - 1)) * layout.source.size; };
  const auto dy = [&](int turn) {
    return shared_packs() + layout.target_at + (turn & (layout.stages - 1)) * layout.target.size;
  };
  const auto start_load = [&](int tile, int turn) {
    if (tile >= layout.tiles) return;
    Tile(layout, layout.source, tile).start_load(work.source, launch.args[Port::kX], x(turn));
    Tile(layout, layout.target, tile).start_load(work.target, launch.args[Port::kDy], dy(turn));
  };
  start_load(blockIdx.x, 0);
  const std::uint16_t* const places = list_places(layout);
  // No load reaches the cells that round a tile up.
  for (int i = layout.target.pixels * layout.target.across.pitch + threadIdx.x; i < layout.target.size;
       i += gpu::kThreads)
    dy(0)[i] = dy(1)[i] = {};

  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0), split = warp % layout.splits;
  const Job job(layout, blockIdx.z * kWarps + warp / layout.splits);
  const bool busy = job.bundle < bundles_of_block(layout);
  Gradient<T, kJobPairs, kPacks> gradient(layout, job);
#pragma unroll 1
  for (int tile = blockIdx.x, turn = 0; tile < layout.tiles; tile += layout.parts, ++turn) {
    await_copies();
    Tile(layout, layout.source, tile).apply_prologue<T>(work.source, launch, x(turn));
    __syncthreads();
    if (layout.stages == 2) start_load(tile + layout.parts, turn + 1);
#pragma unroll 1
    for (int cell = 16 * split; busy && cell < layout.cells; cell += 16 * layout.splits)
      gradient.add(x(turn), dy(turn), places, cell);
    if (layout.stages == 2) continue;
    __syncthreads();
    start_load(tile + layout.parts, turn + 1);
  }
  const std::size_t elements =
      std::size_t{layout.group_c.value()} * layout.taps * layout.target.row_packs * kVector;
  if (busy)
    gradient.store(static_cast<float*>(launch.workspace) + (blockIdx.x * layout.splits + split) * elements);
}

template <class T>
auto kernel_for(const Layout& layout) {
  if (layout.job_pairs == kManyPairs) return weight_gradient_kernel<T, kManyPairs, 1>;
  if (layout.job_packs == 1) return weight_gradient_kernel<T, kFewPairs, 1>;
  if (layout.job_packs == 2) return weight_gradient_kernel<T, kFewPairs, 2>;
  return layout.job_packs == 3 ? weight_gradient_kernel<T, kFewPairs, 3>
                               : weight_gradient_kernel<T, kFewPairs, 4>;
}

}  // namespace

void launch_weight_gradient(const Layout& layout, const Launch& launch) {
  const bool half = launch.op.dtype == DType::kF16;
  launch_halo(half ? kernel_for<__half>(layout) : kernel_for<__nv_bfloat16>(layout), layout, launch);
}

}  // namespace twinfuse::native::halo
