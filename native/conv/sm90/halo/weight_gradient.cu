// The weight gradient of a 3x3 filter. Each of three warpgroups holds one row of it, for 64 channels of x and
// 64 of dy. x is the left factor. The right one is dy three times over, each time from another pixel on.
// Three more warps apply the prologue, and a last one copies.
#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/halo/prologue.cuh"

namespace twinfuse::native::hopper_halo {
namespace {

constexpr int kConsumers = 3 * kWarpgroup, kCopier = kConsumers + 32 * kPrologueWarps;

struct Shared {
  alignas(1024) std::byte tiles[kMemory];
  Pipeline::Barriers pipeline;
};

struct Share {
  __device__ explicit Share(const Layout& layout)
      : k(panel_of(layout, layout.source, blockIdx.x % (layout.grouped ? layout.slabs : layout.panels))),
        c(panel_of(layout, layout.target, blockIdx.x % layout.slabs / layout.panels)),
        part(blockIdx.x / layout.slabs) {}

  ChannelRange k, c;
  int part;
};

// A stage starts with dy.
__device__ Address x_at(const Layout& layout, Address stage, int plane) {
  return stage + layout.source.bytes + plane * layout.target.bytes;
}

// The tiles go backwards, since the last ones were written last, and are still in the L2 cache.
template <class Body>
__device__ __forceinline__ void for_each_tile(const Layout& layout, const Share& share, const Body& body) {
#pragma unroll 1
  for (int index = layout.tiles - 1 - share.part; index >= 0; index -= layout.parts)
    body(Tile(layout, index));
}

__device__ __forceinline__ void copy_tiles(const WeightGradient& work, const Share& share,
                                           Pipeline pipeline) {
  const Layout& layout = work.layout;
  const int bytes =
      copied_bytes(layout, layout.source) + layout.phase_count * copied_bytes(layout, layout.target);
  for_each_tile(layout, share, [&](const Tile& tile) {
    pipeline.fill(bytes, [&](Address stage, Mbarrier done) {
      load(stage, work.source, done, tile.corner(layout.source, share.k.first));
      for (int i = 0; i < layout.phase_count; ++i) {
        load(x_at(layout, stage, i), work.target[i], done, tile.corner(layout.target, share.c.first));
      }
    });
  });
}

template <class T>
__device__ __forceinline__ void apply_prologue(const WeightGradient& work, const Share& share,
                                               Pipeline pipeline) {
  const Layout& layout = work.layout;
  const NormPrologue<T> prologue(work.launch, layout.target, share.c);
  for_each_tile(layout, share, [&](const Tile& tile) {
    pipeline.change([&](Address stage) {
#pragma unroll 1
      for (int plane = 0; plane < layout.phase_count; ++plane)
        prologue.apply(x_at(layout, stage, plane), tile, plane);
    });
  });
}

template <class T, bool kStrided>
__device__ __forceinline__ void multiply(const WeightGradient& work, const Share& share, Pipeline pipeline) {
  const Layout& layout = work.layout;
  const core::Geometry& g = work.launch.op.shape;
  const WeightGradient::Row& row = work.rows[__shfl_sync(~0U, threadIdx.x / kWarpgroup, 0)];
  using Factor = WgmmaDescriptor<Sum::kAcrossRows>;
  float sums[3 * kPanel / 2];
#pragma unroll
  for (int i = 0; i < 3 * kPanel / 2; ++i) sums[i] = 0;
  for_each_tile(layout, share, [&](const Tile& /*tile*/) {
    const Address stage = pipeline.acquire();
    const auto x_of = [&](int run) { return Factor(x_at(layout, stage, row.planes[run]), 0); };
    const auto dy_of = [&](int run) {
      return Factor(stage + row.offsets[run] * kPanelRowBytes, 0, layout.group_rows, g.dilation_w);
    };
    Factor x[] = {x_of(0), x_of(1)}, dy[] = {dy_of(0), dy_of(1)};
    const int dy_rows = 2 * layout.group_rows;
    pin(sums);
#pragma unroll 1
    for (int left = layout.width; left > 0; left -= 16) {
      begin_products();
      wgmma<T, (kStrided ? 2 : 3) * kPanel>(sums, x[0], dy[0], true);
      if constexpr (kStrided) wgmma<T, kPanel>(sums + kPanel, x[1], dy[1], true);
      end_products();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        x[i].skip_rows(16);
        dy[i].skip_rows(dy_rows);
      }
    }
    await_products();
    pin(sums);
    pipeline.release(pipeline.advance());
  });

  const auto group_c = static_cast<int>(g.c / g.groups), group_k = static_cast<int>(g.k / g.groups);
  float* const gradient =
      static_cast<float*>(work.launch.workspace) + std::size_t{9} * share.part * g.k * group_c;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int c = share.c.first + own_channel() + 8 * half, group = c / group_c;
    if (c >= share.c.end) continue;
#pragma unroll
    for (int j = 0; j < 3 * kPanel / 4; ++j) {
      const int k = share.k.first + j % 16 / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
      if (static_cast<unsigned>(k - group * group_k) < group_k)
        gradient[(k * 9 + row.taps[j / 16]) * group_c + c - group * group_c] =
            sums[j / 2 * 4 + 2 * half + j % 2];
    }
  }
}

template <class T, bool kStrided>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    weight_gradient_kernel(const __grid_constant__ WeightGradient work) {
  Shared& shared = shared_memory<Shared>();
  const Layout& layout = work.layout;
  const Pipeline pipeline(address_of(shared.tiles), layout.stage_bytes, layout.stages, shared.pipeline,
                          work.launch.op.prologue.affine);
  if (threadIdx.x == kCopier) pipeline.init(kConsumers / 32, kPrologueWarps);
  for (int i = 0; i < layout.stages; ++i) {
    std::byte* const stage = shared.tiles + i * layout.stage_bytes;
    clear_rest(stage, layout, layout.source);
    for (int j = 0; j < layout.phase_count; ++j)
      clear_rest(stage + layout.source.bytes + j * layout.target.bytes, layout, layout.target);
  }
  proxy_fence();
  __syncthreads();
  if (threadIdx.x < kConsumers) {
    multiply<T, kStrided>(work, Share(layout), pipeline);
  } else if (threadIdx.x < kCopier) {
    if (work.launch.op.prologue.affine) apply_prologue<T>(work, Share(layout), pipeline);
  } else if (threadIdx.x == kCopier) {
    copy_tiles(work, Share(layout), pipeline);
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
