// Both products have a row for each channel of dx, so that the first one's result can be the second one's
// left factor without leaving its registers. Memory bounds the kernel, and a warpgroup takes one thing at a
// time. Three more warps run the attached ops.
#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/paired_gradients.hpp"
#include "native/conv/sm90/panel_rows.cuh"
#include "native/conv/sm90/pipeline.cuh"

namespace twinfuse::native {
namespace {

using namespace hopper;

constexpr int kConsumers = 2 * kWarpgroup, kChangers = 3 * 32, kCopier = kConsumers + kChangers;
constexpr int kTileDone = 1;  // A hardware barrier for each warpgroup.

struct Shared {
  alignas(1024) std::byte tiles[PairedGradients::kMemory];
  Pipeline::Barriers pipeline;
  std::uint64_t filter_ready;
  uint4 zeros;
};

struct Step {
  __device__ Step(const PairedGradients& pair, unsigned number)
      : pixel(pair.image_steps.take_remainder(number) * kPanel), image(number) {}

  int pixel, image;
};

// A pixel of dx, as a spread z sees it.
class SpreadPixel {
 public:
  __device__ SpreadPixel(const PairedGradients& pair, unsigned pixel)
      : pair_(pair), w_(pair.width.take_remainder(pixel)), h_(pair.height.take_remainder(pixel)), n_(pixel) {}

  __device__ bool has_addend() const { return (h_ | w_) % 2 == 0; }
  // Of z's first pixel at or after this one.
  __device__ int addend_row() const {
    const unsigned line = n_ * ((pair_.height.value() + 1) / 2) + (h_ + 1) / 2;
    return line * ((pair_.width.value() + 1) / 2) + (h_ % 2 == 0 ? (w_ + 1) / 2 : 0);
  }

 private:
  const PairedGradients& pair_;
  unsigned w_, h_, n_;
};

struct Share {
  __device__ Share(const PairedGradients& of, const Shared& memory)
      : pair(of), shared(memory), slab(blockIdx.x % of.slabs), part(blockIdx.x / of.slabs) {}

  __device__ bool has_products() const { return pair.other.op.kind == core::OpKind::kProducts; }
  __device__ bool has_producers() const { return pair.norm.exists() || pair.tail.exists(); }
  __device__ int first_channel(int side) const { return (slab * pair.sides + side) * kPanel; }
  __device__ Address filter(int side) const {
    return address_of(shared.tiles) + side * pair.dy_panels * kPanelBytes;
  }
  __device__ Mbarrier filter_ready() const { return {address_of(&shared.filter_ready)}; }
  __device__ Pipeline pipeline() const {
    return {filter(pair.sides), pair.stage_bytes, pair.stages, shared.pipeline, has_producers()};
  }

  const PairedGradients& pair;
  const Shared& shared;
  int slab, part;
};

// The warps that read a step's mask ask for it less than a step ahead.
__device__ __forceinline__ void prefetch_mask(const PairedGradients& pair, const Step& step) {
  const auto* const mask = pair.data.args.as<uint4>(Port::kMask);
  const auto pack_of = [&](int pixel) {
    return (1U * step.image * pair.pixels + pixel) * static_cast<unsigned>(pair.data.op.shape.c) / 128;
  };
  const unsigned first = pack_of(step.pixel), end = pack_of(min(step.pixel + kPanel, pair.pixels));
  if (mask != nullptr && end > first) prefetch(mask + first, (end - first) * sizeof(uint4));
}

__device__ __forceinline__ void copy_tiles(const Share& share) {
  const PairedGradients& pair = share.pair;
  share.filter_ready().arrive_expecting(pair.sides * pair.dy_panels * kPanelBytes);
  for (int side = 0; side < pair.sides; ++side) {
    for (int i = 0; i < pair.dy_panels; ++i)
      load(share.filter(side) + i * kPanelBytes, pair.filter, share.filter_ready(), share.first_channel(side),
           0, i * kPanel);
  }
  Pipeline pipeline = share.pipeline();
  for (int number = share.part; number < pair.steps; number += pair.parts) {
    const Step step(pair, number);
    prefetch_mask(pair, step);
    pipeline.fill(pair.loaded_bytes, [&](Address stage, Mbarrier done) {
      const auto copy = [&](int at, const CUtensorMap& map, int first_channel, int panels) {
#pragma unroll 1
        for (int i = 0; i < panels; ++i)
          load(stage + at + i * kPanelBytes, map, done, first_channel + i * kPanel, step.pixel, step.image);
      };
      const core::Epilogue& epilogue = pair.data.op.epilogue;
      copy(0, pair.dy, 0, pair.dy_panels);
      if (pair.norm.exists()) copy(pair.norm_x_at, pair.norm_x, 0, pair.dy_panels);
      if (epilogue.accumulate) copy(pair.dx_at, pair.dx, share.first_channel(0), pair.sides);
      for (int i = 0; i < pair.sides && pair.addend_rows > 0; ++i) {
        load(stage + pair.dx_at + i * kPanelBytes, pair.addend, done, share.first_channel(i),
             SpreadPixel(pair, step.image * pair.pixels + step.pixel).addend_row());
      }
      if (epilogue.bn_sums) copy(pair.x_at, pair.x, share.first_channel(0), pair.sides);
      copy(pair.other_x_at, pair.other_x, share.has_products() ? 0 : share.first_channel(0),
           pair.other_x_panels);
    });
  }
}

// The slabs take turns to write the result. `change_of(step)` runs before the step's stage is waited for.
template <class T, class ChangeOf>
__device__ __forceinline__ void run_producer(const Share& share, const PanelRows<T>& own,
                                             const ChangeOf& change_of, int at, void* result) {
  const PairedGradients& pair = share.pair;
  Pipeline pipeline = share.pipeline();
#pragma unroll 1
  for (int number = share.part, writer = 0; number < pair.steps; number += pair.parts) {
    const Step step(pair, number);
    const auto change = change_of(step);
    pipeline.change([&](Address stage) {
      own.apply(change, stage + at, stage + pair.norm_x_at,
                {step.image * pair.pixels + step.pixel, min(pair.pixels - step.pixel, kPanel)},
                writer == share.slab ? result : nullptr);
    });
    if (++writer == pair.slabs) writer = 0;
  }
}

// With both, the tail gets one warp.
template <class T>
__device__ __forceinline__ void run_producers(const Share& share) {
  using P = Pack<T, kVector>;
  const PairedGradients& pair = share.pair;
  const int thread = threadIdx.x - kConsumers;
  const int appliers = !pair.norm.exists() ? 0 : pair.tail.exists() ? kChangers - 32 : kChangers;
  if (thread < appliers) {
    const PanelRows<T> own(thread, appliers, pair.dy_panels, 0, pair.norm.channels);
    if (pair.norm.factor != nullptr) {
      const float per_pixel = 1 / static_cast<float>(pair.pixels);
      const auto of_image = [&](const Step& step) {
        return BnApply<P>(pair.norm, own.pack(), step.image, per_pixel);
      };
      return run_producer(share, own, of_image, 0, pair.norm.result);
    }
    const BnApply<P> apply(pair.norm, own.pack());
    return run_producer(
        share, own, [&](const Step&) { return apply; }, 0, pair.norm.result);
  }
  const PanelRows<T> own(thread - appliers, kChangers - appliers, pair.other_x_panels, 0, pair.tail.channels);
  const PivotedTail<P> tail(pair.tail, own.pack(), blockIdx.x == 0 && own.is_first());
  run_producer(
      share, own, [&](const Step&) { return tail; }, pair.other_x_at, pair.tail.result);
}

template <class T, GradientSums kSums, bool kProducts>
class Consumer {
 public:
  __device__ explicit Consumer(const Share& share)
      : share_(share),
        pair_(share.pair),
        own_(__shfl_sync(~0U, threadIdx.x / kWarpgroup, 0)),
        side_(own_ % pair_.sides),
        first_channel_(share.first_channel(side_)),
        channels_(static_cast<int>(pair_.data.op.shape.c)),
        gradient_(pair_.data, first_channel_),
        prologue_(pair_.other, first_channel_) {}

  __device__ __forceinline__ void run() {
    const int turns = 2 / pair_.sides, first = own_ / pair_.sides;
    Pipeline pipeline = share_.pipeline();
    pipeline.seek(first);
    share_.filter_ready().wait(0);
    int number = share_.part + first * pair_.parts;
    Gates gates = gates_of(number);
#pragma unroll 1
    while (number < pair_.steps) {
      const Step step(pair_, number);
      const Address stage = pipeline.acquire();
      Block blocks[4];
      differentiate(stage, step, gates, blocks);
      // Not earlier, as the proxy fence would wait for it.
      gates = gates_of(number += turns * pair_.parts);
      if constexpr (kProducts) {
        const T* const factors = pair_.other.args.template as<T>(Port::kFactor);
        add_products(stage, blocks, factors != nullptr ? static_cast<float>(factors[step.image]) : 1);
      } else {
        add_weight_gradient(stage, step, blocks);
      }
      if (threadIdx.x % kWarpgroup == 0) wait_for_stores();
      __syncwarp();
      pipeline.release(pipeline.advance());
      if (turns > 1) pipeline.advance();
    }
    const int summer = share_.part * turns + first;
    if constexpr (kSums != GradientSums::kNone)
      gradient_.store(pair_.data.workspace, summer, {first_channel_, channels_});
    store_partial(summer);
  }

 private:
  __device__ int row_of(const Step& step, int pixel) const {
    return step.pixel + pixel < pair_.pixels ? step.image * pair_.pixels + step.pixel + pixel : -1;
  }

  __device__ Gates gates_of(int number) const {
    const Step step(pair_, min(number, pair_.steps - 1));
    return {[&](int pixel) { return row_of(step, pixel); }, pair_.data.args[Port::kMask], first_channel_,
            channels_};
  }

  // All at once, since the results take their place.
  __device__ __forceinline__ void load_addends(Address panel, const Step& step, Block (&blocks)[4]) const {
    if (pair_.addend_rows == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        blocks[i] = {};
        if (pair_.data.op.epilogue.accumulate) blocks[i].load_transposed(own_block(panel) + i * kBlockBytes);
      }
      return;
    }
    const int first = step.image * pair_.pixels + step.pixel + threadIdx.x % 32;
    unsigned present[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      present[i] = __ballot_sync(~0U, SpreadPixel(pair_, first + 32 * i).has_addend());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned own = 1U << (i % 2 * 16 + own_block_pixel());
      const int row = __popc(present[i / 2] & (own - 1)) + (i < 2 ? 0 : __popc(present[0]));
      blocks[i].load_transposed((present[i / 2] & own) != 0 ? panel + swizzled(row, own_block_pack())
                                                            : address_of(&share_.shared.zeros));
    }
  }

  // Starts storing dx, and leaves it in `blocks` too.
  __device__ __forceinline__ void differentiate(Address stage, const Step& step, const Gates& gates,
                                                Block (&blocks)[4]) {
    float sums[kPanel / 2];
    pin(sums);
#pragma unroll 1
    for (int panel = 0; panel < pair_.dy_panels; ++panel) {
      run_products<4>([&](int slice) {
        wgmma<T, kPanel>(
            sums, WgmmaDescriptor<Sum::kAcrossRows>(share_.filter(side_) + panel * kPanelBytes, slice),
            WgmmaDescriptor<Sum::kAlongRows>(stage + panel * kPanelBytes, slice), panel > 0 || slice > 0);
      });
    }
    const Address own = stage + side_ * kPanelBytes;
    load_addends(own + pair_.dx_at, step, blocks);
    await_products();
    pin(sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Address at = own_block(own) + i * kBlockBytes;
      Block x;
      if constexpr (kSums != GradientSums::kNone) x.load_transposed(at + pair_.x_at);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[8 * i + j] += blocks[i].template element<T>(j);
      blocks[i] = gradient_.finish(sums + 8 * i, x, gates.of_block(i));
      blocks[i].store_transposed(at + pair_.dx_at);
    }
    proxy_fence();
    barrier_sync(kTileDone + own_, kWarpgroup);
    if (threadIdx.x % kWarpgroup == 0)
      store(pair_.dx, own + pair_.dx_at, first_channel_, step.pixel, step.image);
    __syncwarp();
    if constexpr (kSums != GradientSums::kNone) gradient_.end_tile();
  }

  // Calls body(columns) with a constant: the second op's, rounded up to whole panels.
  template <int kColumns = kPanel, class Body>
  __device__ __forceinline__ void with_columns(const Body& body) const {
    if constexpr (kColumns < 2 * kCount) {
      if (pair_.columns > kColumns) return with_columns<kColumns + kPanel>(body);
    }
    body(std::integral_constant<int, kColumns>{});
  }

  template <int kColumns, int kSize>
  __device__ __forceinline__ static void multiply(float (&sums)[kSize], Block (&left)[4], Address right,
                                                  bool add) {
    pin(left);
    pin(sums);
    run_products<4>([&](int i) {
      wgmma<T, kColumns>(sums, left[i], WgmmaDescriptor<Sum::kAcrossRows>(right, i), add || i > 0);
    });
    await_products();
    pin(sums);
    pin(left);
  }

  // Tensor cores truncate as they add, so each step's sums go into rounded ones.
  __device__ __forceinline__ void add_products(Address stage, Block (&dx)[4], float factor) {
    with_columns([&](auto columns) {
      float sums[decltype(columns)::value / 2];
      multiply<decltype(columns)::value>(sums, dx, stage + pair_.other_x_at, false);
#pragma unroll
      for (int i = 0; i < decltype(columns)::value / 2; ++i) totals_[i] = fmaf(sums[i], factor, totals_[i]);
    });
    float row_sums[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) row_sums[i / 2 % 2] += dx[i / 8].template element<T>(i % 8);
#pragma unroll
    for (int i = 0; i < 2; ++i) row_totals_[i] = fmaf(row_sums[i], factor, row_totals_[i]);
  }

  __device__ __forceinline__ void add_weight_gradient(Address stage, const Step& step, Block (&x)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      x[i].load_transposed(own_block(stage + pair_.other_x_at + side_ * kPanelBytes) + i * kBlockBytes);
    prologue_.apply(x, [&](int pixel) { return row_of(step, pixel); });
    with_columns([&](auto columns) { multiply<decltype(columns)::value>(totals_, x, stage, true); });
  }

  __device__ __forceinline__ void store_partial(int summer) const {
    const int columns = pair_.columns, first = first_channel_ + own_channel();
    float* const matrix = pair_.partial + std::size_t{1} * summer * channels_ * (columns + int{kProducts});
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int channel = first + i / 2 % 2 * 8, column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (channel < channels_ && column < columns)
        matrix[kProducts ? channel * columns + column : column * channels_ + channel] = totals_[i];
    }
    if constexpr (kProducts) {
      float sum = fold(row_totals_[0], row_totals_[1], 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      const int channel = first + threadIdx.x % 2 * 8;
      if (channel < channels_ && threadIdx.x % 4 < 2) matrix[channels_ * columns + channel] = sum;
    }
  }

  static constexpr int kCount = kProducts ? kPanel : 2 * kPanel;

  const Share& share_;
  const PairedGradients& pair_;
  int own_, side_, first_channel_, channels_;
  ChannelGradient<T, kSums> gradient_;
  ChannelPrologue<T> prologue_;
  float totals_[kCount] = {}, row_totals_[2] = {};
};

template <class T, GradientSums kSums, bool kProducts>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    paired_gradients_kernel(const __grid_constant__ PairedGradients pair) {
  const Share share(pair, shared_memory<Shared>());
  if (threadIdx.x == kConsumers) {
    share.pipeline().init(pair.sides * kWarpgroup / 32, kChangers / 32);
    share.filter_ready().init(1);
    shared_memory<Shared>().zeros = {};
    proxy_fence();
  }
  __syncthreads();
  if (threadIdx.x < kConsumers) {
    raise_registers<216>();
    Consumer<T, kSums, kProducts>(share).run();
  } else {
    lower_registers<72>();
    if (threadIdx.x == kCopier) {
      copy_tiles(share);
    } else if (threadIdx.x < kCopier && share.has_producers()) {
      run_producers<T>(share);
    }
  }
}

template <class T>
auto kernel_for(const PairedGradients& pair) {
  using enum GradientSums;
  const GradientSums sums = gradient_sums_of(pair.data.op);
  if (pair.other.op.kind == core::OpKind::kProducts)
    return sums == kNone ? paired_gradients_kernel<T, kNone, true> : paired_gradients_kernel<T, kRelu, true>;
  if (sums == kNone) return paired_gradients_kernel<T, kNone, false>;
  return sums == kRelu ? paired_gradients_kernel<T, kRelu, false>
                       : paired_gradients_kernel<T, kGeneral, false>;
}

}  // namespace

void launch_paired_gradients(const PairedGradients& pair) {
  const bool half = pair.data.op.dtype == DType::kF16;
  start_large(pair.data, half ? kernel_for<__half>(pair) : kernel_for<__nv_bfloat16>(pair),
              {pair.parts * pair.slabs, kConsumers + kWarpgroup, sizeof(Shared)}, pair);
}

}  // namespace twinfuse::native
