// The weight gradient of a 3x3 filter. Each of three warpgroups holds one row of it, for 64 channels of x and 64 of
// dy. x is the left factor, and passes through registers for its prologue. The right factor is dy three times over,
// each time from another pixel on.
#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/halo/tiles.cuh"
#include "native/conv/sm90/pipeline.cuh"

namespace twinfuse::native::hopper_halo {
namespace {

constexpr int kConsumers = 3 * kWarpgroup;

struct Shared {
  alignas(1024) std::byte tiles[kMemory];
  Pipeline::Barriers pipeline;
};

struct Share {
  __device__ explicit Share(const Layout& layout)
      : first_k(blockIdx.x % layout.panels * kPanel),
        first_c(blockIdx.x % layout.slabs / layout.panels * kPanel),
        part(blockIdx.x / layout.slabs) {}

  int first_k, first_c, part;
};

// The tiles go backwards, since the last ones were written last, and are still in the L2 cache.
template <class Body>
__device__ __forceinline__ void for_each_tile(const Layout& layout, const Share& share, const Body& body) {
#pragma unroll 1
  for (int index = layout.tiles - 1 - share.part; index >= 0; index -= layout.parts) body(Tile(layout, index));
}

__device__ __forceinline__ void copy_tiles(const WeightGradient& work, const Share& share, Pipeline pipeline) {
  const Layout& layout = work.layout;
  const int bytes = (layout.source.pixels + layout.phase_count * layout.target.pixels) * kPanelRowBytes;
  for_each_tile(layout, share, [&](const Tile& tile) {
    pipeline.fill(bytes, [&](Address stage, Mbarrier done) {
      load(stage, work.source, done, tile.corner(layout.source, share.first_k));
      for (int i = 0; i < layout.phase_count; ++i) {
        load(stage + layout.source.bytes + i * layout.target.bytes, work.target[i], done,
             tile.corner(layout.target, share.first_c));
      }
    });
  });
}

template <class T, bool kStrided>
__device__ __forceinline__ void multiply(const WeightGradient& work, const Share& share, Pipeline pipeline) {
  const Layout& layout = work.layout;
  const core::Geometry& g = work.launch.op.shape;
  const WeightGradient::Row& row = work.rows[__shfl_sync(~0U, threadIdx.x / kWarpgroup, 0)];
  const ChannelPrologue<T> prologue(work.launch, share.first_c);
  float sums[3 * kPanel / 2] = {};
  for_each_tile(layout, share, [&](const Tile& tile) {
    const Address stage = pipeline.acquire();
#pragma unroll 1
    for (int first = 0; first < layout.width; first += 64) {
      const int slices = min(layout.width - first, 64) / 16;
      const auto add = [&]<int kTaps>(float* into, int plane, int offset) {
        const Address blocks =
            own_block(stage + layout.source.bytes + plane * layout.target.bytes + first * kPanelRowBytes);
        Block x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i].load_transposed(blocks + min(i, slices - 1) * kBlockBytes);
        prologue.apply(x, [&](int pixel) { return tile.pixel(layout.target, plane, first + pixel).row; });
        pin(x);
        pin(sums);
        const auto start = [&](int i) {
          wgmma<T, kTaps * kPanel>(into, x[i],
                                   WgmmaDescriptor<Sum::kAcrossRows>(stage + offset * kPanelRowBytes, first / 16 + i,
                                                                     layout.group_rows, g.dilation_w),
                                   true);
        };
        if (slices == 4) {
          run_products<4>(start);
        } else if (slices == 3) {
          run_products<3>(start);
        } else if (slices == 2) {
          run_products<2>(start);
        } else {
          run_products<1>(start);
        }
        await_products();
        pin(sums);
        pin(x);
      };
      add.template operator()<kStrided ? 2 : 3>(sums, row.planes[0], row.offsets[0]);
      if constexpr (kStrided) add.template operator()<1>(sums + kPanel, row.planes[1], row.offsets[1]);
    }
    pipeline.release(pipeline.advance());
  });

  const auto k = static_cast<int>(g.k), c = static_cast<int>(g.c);
  float* const gradient = static_cast<float*>(work.launch.workspace) + std::size_t{9} * share.part * k * c;
#pragma unroll
  for (int i = 0; i < 3 * kPanel / 2; ++i) {
    const int own_k = share.first_k + i % 32 / 4 * 8 + threadIdx.x % 4 * 2 + i % 2,
              own_c = share.first_c + own_channel() + i / 2 % 2 * 8;
    if (own_k < k && own_c < c) gradient[(own_k * 9 + row.taps[i / 32]) * c + own_c] = sums[i];
  }
}

template <class T, bool kStrided>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    weight_gradient_kernel(const __grid_constant__ WeightGradient work) {
  Shared& shared = shared_memory<Shared>();
  const Layout& layout = work.layout;
  const Pipeline pipeline(address_of(shared.tiles), layout.stage_bytes, layout.stages, shared.pipeline);
  if (threadIdx.x == kConsumers) pipeline.init(kConsumers / 32);
  for (int i = 0; i < layout.stages; ++i) {
    std::byte* const stage = shared.tiles + i * layout.stage_bytes;
    clear_end(stage, layout.source);
    for (int j = 0; j < layout.phase_count; ++j)
      clear_end(stage + layout.source.bytes + j * layout.target.bytes, layout.target);
  }
  proxy_fence();
  __syncthreads();
  gpu::await_predecessor();
  if (threadIdx.x < kConsumers) {
    raise_registers<160>();
    multiply<T, kStrided>(work, Share(layout), pipeline);
  } else {
    lower_registers<32>();
    if (threadIdx.x == kConsumers) copy_tiles(work, Share(layout), pipeline);
  }
}

template <class T>
auto kernel_for(const Layout& layout) {
  return layout.phase_count > 1 ? weight_gradient_kernel<T, true> : weight_gradient_kernel<T, false>;
}

}  // namespace

void launch_weight_gradient(const WeightGradient& work) {
  const Layout& layout = work.layout;
  const bool half = work.launch.op.dtype == DType::kF16;
  start_large(work.launch, half ? kernel_for<__half>(layout) : kernel_for<__nv_bfloat16>(layout),
              {layout.parts * layout.slabs, kConsumers + kWarpgroup, sizeof(Shared)}, work);
}

}  // namespace twinfuse::native::hopper_halo
