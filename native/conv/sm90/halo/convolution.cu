// Forward convolutions and data gradients. Two warpgroups multiply, with the filter on the left and pixels on
// the right; three more warps apply the prologue; and a last one copies.
#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/halo/feeds.cuh"

namespace twinfuse::native::hopper_halo {
namespace {

constexpr int kConsumers = 2 * kWarpgroup, kCopier = kConsumers + 32 * kPrologueWarps,
              kThreads = kCopier + 32;
constexpr int kMostSums = 128;
// Hardware barriers, with one for each multiplying warpgroup.
constexpr int kTurn = 1, kTileDone = 3;
constexpr int kEarlyStep = 5;  // By now the store of the tile before has nearly always left shared memory.
constexpr int kNothing = -1;

// One of the two warpgroups that multiply.
template <class T, bool kForward, GradientSums kSums>
class Consumer {
  static constexpr bool kReadsX = kSums != GradientSums::kNone;

 public:
  __device__ explicit Consumer(const Share& share)
      : share_(share),
        conv_(share.conv),
        layout_(share.layout),
        own_(__shfl_sync(~0U, threadIdx.x / kWarpgroup, 0)),
        side_(layout_.shares_source ? own_ : 0),
        first_channel_(share.target_panel(side_).first),
        items_((layout_.tiles - share.part + layout_.parts - 1) / layout_.parts * layout_.phase_count),
        sources_(share.sources()),
        filters_(share.filters(side_)),
        gradient_(conv_.launch, first_channel_) {}

  __device__ __forceinline__ void run() {
    if (!streams()) share_.filter_ready().wait(0);
#pragma unroll 1
    for (int number = own_ - side_; number < items_; number += turns()) take(number);
    if (is_leader()) wait_for_stores();
    const auto store_sums = [&](const auto& sums) {
      sums.store(conv_.launch.workspace, share_.part * turns() + own_ - side_, share_.target_panel(side_));
    };
    if (kForward && conv_.launch.op.moments() != core::Moments::kNone) store_sums(statistics_);
    if (kReadsX) store_sums(gradient_);
  }

 private:
  __device__ static bool is_leader() { return threadIdx.x % kWarpgroup == 0; }
  __device__ int turns() const { return layout_.shares_source ? 1 : 2; }
  __device__ bool streams() const { return layout_.filter_stages > 0; }
  __device__ bool adds() const { return !kForward && conv_.launch.op.epilogue.accumulate; }
  __device__ bool masks() const { return !kForward && conv_.launch.args[Port::kMask] != nullptr; }

  __device__ void fetch(const CUtensorMap& map, BoxCorner corner, bool wanted) const {
    share_.result_ready(own_).arrive_expecting(wanted ? copied_bytes(layout_, layout_.target) : 0);
    if (wanted) load(share_.result(own_), map, share_.result_ready(own_), corner);
  }
  __device__ void await_fetch() {
    share_.result_ready(own_).wait(parity_);
    parity_ ^= 1;
  }

  // An item is one plane of one of the target's tiles.
  __device__ __forceinline__ void take(int number) {
    const int round = number / layout_.phase_count;
    const Tile tile(layout_, share_.part + round * layout_.parts);
    const Phase& phase = layout_.phases[number - round * layout_.phase_count];
    const BoxCorner corner = tile.corner(layout_.target, first_channel_);
    existence_.update(layout_, tile, phase.plane);
    Gates gates[4];
#pragma unroll
    for (int i = 0; i < 4 && masks(); ++i) {
      gates[i] = Gates([&](int pixel) { return tile.pixel(layout_.target, phase.plane, 64 * i + pixel).row; },
                       conv_.launch.args[Port::kMask], first_channel_, layout_.target.channels);
    }

    const auto early = [&] {
      if (is_leader()) {
        wait_for_stores();
        fetch(adds() ? conv_.target[phase.plane] : conv_.x[phase.plane], corner, adds() || kReadsX);
        if (adds() && kReadsX) prefetch(conv_.x[phase.plane], corner);
      }
      __syncwarp();
    };
    const int steps = (phase.end_tap - phase.first_tap) * layout_.panels;
    const int early_step =
        !layout_.shares_source || !streams() || steps == 0 ? kNothing : min(kEarlyStep, steps / 2);
#pragma unroll
    for (float& sum : sums_) sum = 0;
    pin(sums_);
    if (early_step == kNothing) early();
    if (!layout_.shares_source) {
      sources_.seek((round * layout_.load_count + phase.first_load) * layout_.panels);
      if (streams()) filters_.seek((round * layout_.tap_count + phase.first_tap) * layout_.panels);
      // Out of turn, a stage's barrier could be two phases behind, and look complete.
      if (number > 0) barrier_sync(kTurn + own_, kConsumers);
    }
    const auto started = [&] {
      if (!layout_.shares_source && number + 1 < items_) barrier_arrive(kTurn + 1 - own_, kConsumers);
    };
    multiply(
        phase,
        [&](int step) {
          if (step == early_step) early();
        },
        started);

    await_fetch();
    if (adds()) {
      add_tile();
      if constexpr (kReadsX) {
        proxy_fence();
        barrier_sync(kTileDone + own_, kWarpgroup);
        if (is_leader()) fetch(conv_.x[phase.plane], corner, true);
        __syncwarp();
      }
    }
    if (masks()) apply_mask(gates);
    if (adds() && kReadsX) await_fetch();
    finish();
    proxy_fence();
    barrier_sync(kTileDone + own_, kWarpgroup);
    if (is_leader()) store(conv_.target[phase.plane], share_.result(own_), corner);
  }

  // Each width and each kind of filter has a loop of its own, since tensor cores idle during any but the
  // shortest.
  template <int kIndex = 0, class Stepped, class Started>
  __device__ __forceinline__ void multiply(const Phase& phase, const Stepped& stepped,
                                           const Started& started) {
    constexpr int kWidth = kWidths[kIndex];
    if constexpr (kWidth < 2 * kMostSums) {
      if (layout_.width > kWidth) return multiply<kIndex + 1>(phase, stepped, started);
    }
    const auto ignore = [](int /*step*/) {};
    if (streams()) return multiply_as<kWidth, true, 4>(phase, stepped, started);
    if (layout_.source.channels > kPanel / 2) return multiply_as<kWidth, false, 4>(phase, ignore, started);
    multiply_as<kWidth, false, 2>(phase, ignore, started);
  }

  template <int kWidth, bool kStreams, int kSlices, class Stepped, class Started>
  __device__ __forceinline__ void multiply_as(const Phase& phase, const Stepped& stepped,
                                              const Started& started) {
    const int steps = (phase.end_tap - phase.first_tap) * layout_.panels;
    int used_source = kNothing, used_filter = kNothing;
    const auto release = [&] {
      if (kStreams && used_filter != kNothing) filters_.release(used_filter);
      if (used_source != kNothing) sources_.release(used_source);
    };
    Address source = 0, resident = share_.filter(side_);
    pin(sums_);
#pragma unroll 1
    for (int step = 0, index = phase.first_tap; step < steps; ++step) {
      const Tap& tap = layout_.taps[index];
      if (used_source != kNothing || step == 0) source = sources_.acquire();
      const Address pixels = source + tap.offset * kPanelRowBytes;
      const Address filter = kStreams ? filters_.acquire() : resident + index * kPanelBytes;
      run_products<kSlices>([&](int slice) {
        wgmma<T, kWidth>(sums_,
                         WgmmaDescriptor < kForward ? Sum::kAlongRows : Sum::kAcrossRows > (filter, slice),
                         WgmmaDescriptor<Sum::kAlongRows>(pixels, slice, layout_.group_rows), true);
      });
      await_products<1>();
      release();
      used_source = kNothing;
      if (kStreams) used_filter = filters_.advance();
      stepped(step);
      ++index;
      if (tap.run > 1) continue;
      used_source = sources_.advance();
      if (index < phase.end_tap) continue;
      index = phase.first_tap;
      resident += layout_.tap_count * kPanelBytes;
    }
    started();
    await_products();
    release();
    pin(sums_);
  }

  // This and the next two may read beyond the tile, where no pixel exists.
  __device__ __forceinline__ void add_tile() {
#pragma unroll
    for (int first = 0; first < kMostSums / 8 && 16 * first < layout_.width; first += 4) {
      Block addends[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        addends[i].load_transposed(own_block(share_.result(own_)) + (first + i) * kBlockBytes);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums_[8 * first + i] += addends[i / 8].template element<T>(i % 8);
    }
  }

  __device__ __forceinline__ void apply_mask(const Gates (&gates)[4]) {
#pragma unroll
    for (int block = 0; block < kMostSums / 8; ++block) {
      const Gates::OfBlock passes = gates[block / 4].of_block(block % 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[8 * block + i] = passes[i] ? sums_[8 * block + i] : 0;
    }
  }

  // Two Blocks at a time. The others move up after each turn, so that the loop need not be unrolled.
  __device__ __forceinline__ void finish() {
    Address blocks = own_block(share_.result(own_));
    Existence existence = existence_;
    Block x[2];
    const auto load_x = [&](Address from) {
#pragma unroll
      for (int i = 0; i < 2 && kReadsX; ++i) x[i].load_transposed(from + i * kBlockBytes);
    };
    load_x(blocks);
    if constexpr (kForward) statistics_.begin_tile(Block::of<T>(sums_), existence.of_block(0));
#pragma unroll(kSums == GradientSums::kGeneral ? 1 : Existence::kWords)
    for (int first = 0; first < 2 * kMostSums; first += kEpilogueBatch, blocks += 2 * kBlockBytes) {
      if (first >= layout_.width) break;
      Block values[] = {x[0], x[1]};
      load_x(blocks + 2 * kBlockBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kForward) {
          values[i] = Block::of<T>(sums_ + 8 * i);
          statistics_.add(values[i], existence.of_block(i));
        } else {
          values[i] = gradient_.finish(sums_ + 8 * i, values[i], existence.of_block(i));
        }
        values[i].store_transposed(blocks + i * kBlockBytes);
      }
#pragma unroll
      for (int i = 0; i + 16 < kMostSums; ++i) sums_[i] = sums_[i + 16];
      existence.advance();
    }
    if constexpr (kForward) statistics_.end_tile(existence.count);
    if constexpr (kReadsX) gradient_.end_tile();
  }

  const Share& share_;
  const Convolution& conv_;
  const Layout& layout_;
  int own_, side_, first_channel_, items_, parity_ = 0;
  Pipeline sources_, filters_;
  Existence existence_;
  ChannelStatistics<T> statistics_;
  ChannelGradient<T, kSums> gradient_;
  float sums_[kMostSums];
};

template <class T, bool kForward, GradientSums kSums>
__global__ void __launch_bounds__(kThreads, 1) convolution_kernel(const __grid_constant__ Convolution conv) {
  const Share share(conv, shared_memory<ConvolutionMemory>());
  if (threadIdx.x == kCopier) share.init();
  for (int i = 0; i < conv.layout.stages; ++i)
    clear_rest(pointer_to<std::byte>(share.source(i)), conv.layout, conv.layout.source);
  proxy_fence();
  __syncthreads();
  if (threadIdx.x < kConsumers) {
    raise_registers<200>();
    Consumer<T, kForward, kSums>(share).run();
  } else {
    lower_registers<104>();
    if (threadIdx.x == kCopier) {
      copy_tiles<kForward>(share);
    } else if (threadIdx.x < kCopier && share.has_prologue()) {
      apply_prologue<T, kForward>(share);
    }
  }
}

template <class T>
auto kernel_for(const core::Op& op) {
  using enum GradientSums;
  if (op.kind == core::OpKind::kConvForward) return convolution_kernel<T, true, kNone>;
  if (gradient_sums_of(op) == kNone) return convolution_kernel<T, false, kNone>;
  return gradient_sums_of(op) == kRelu ? convolution_kernel<T, false, kRelu>
                                       : convolution_kernel<T, false, kGeneral>;
}

// An item is a row of a block, at one tap, in one Pack.
struct FilterBlocks {
  const std::uint16_t* filter;
  void* blocks;
  int channels, group, bundle, slabs, taps;

  __host__ __device__ std::int64_t count() const { return slabs * kPanel * taps * kPanel / kVector; }

  __device__ void apply(std::int64_t item) const {
    const auto i = static_cast<int>(item);
    const int tap = i / 8 % taps, row = i / 8 / taps % kPanel, k = i / 8 / taps / kPanel * bundle + row;
    Pairs pack = {};
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      const int c = i % 8 * kVector + j - row / group * group;
      if (row < bundle && k < channels && c >= 0 && c < group)
        pack.values[j / 2] |= unsigned{filter[(k * taps + tap) * group + c]} << j % 2 * 16;
    }
    pack.store(blocks, i);
  }
};

}  // namespace

void launch_filter_blocks(const Layout& layout, const Launch& launch, void* blocks) {
  const core::Geometry& g = launch.op.shape;
  start_each(launch, FilterBlocks{launch.args.as<std::uint16_t>(Port::kW), blocks, static_cast<int>(g.k),
                                  static_cast<int>(g.c / g.groups), layout.bundle, layout.slabs, g.r * g.s});
}

void launch_convolution(const Convolution& conv) {
  const core::Op& op = conv.launch.op;
  const auto kernel = op.dtype == DType::kF16 ? kernel_for<__half>(op) : kernel_for<__nv_bfloat16>(op);
  start_large(conv.launch, kernel,
              {conv.layout.parts * conv.layout.slabs, kThreads, sizeof(ConvolutionMemory)}, conv);
}

}  // namespace twinfuse::native::hopper_halo
