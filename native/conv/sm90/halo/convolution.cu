// Forward convolutions and data gradients. Two warpgroups multiply, with the filter on the left and pixels on the
// right; three more warps apply the prologue; and a last one copies.
#include "native/conv/sm90/channel_rows.cuh"
#include "native/conv/sm90/halo/prologue.cuh"

namespace twinfuse::native::hopper_halo {
namespace {

constexpr int kConsumers = 2 * kWarpgroup, kCopiers = kConsumers + 32 * kPrologueWarps, kThreads = kCopiers + 32;
constexpr int kMostSums = 128;
// Hardware barriers, with one for each multiplying warpgroup.
constexpr int kTurn = 1, kTileDone = 3;
constexpr int kEarlyStep = 3;  // By now the store of the tile before has nearly always left shared memory.
constexpr int kNothing = -1;

// The two results' tiles, the filters and the sources.
struct Shared {
  alignas(1024) std::byte tiles[kMemory];
  Pipeline::Barriers sources, filters[2];
  std::uint64_t filter_ready[2], result_ready[2];
};

// This block's share of the work. An item is one plane of one of the target's tiles.
struct Share {
  __device__ Share(const Convolution& of, Shared& memory)
      : conv(of),
        layout(of.layout),
        shared(memory),
        slab(blockIdx.x % layout.slabs),
        part(blockIdx.x / layout.slabs),
        sides(layout.shares_source ? 2 : 1) {}

  __device__ int first_channel(int side) const { return (slab * sides + side) * kPanel; }
  __device__ bool has_prologue() const { return conv.launch.op.prologue.affine || conv.norm[Port::kDx] != nullptr; }

  __device__ Address result(int warpgroup) const { return address_of(shared.tiles) + warpgroup * layout.target.bytes; }
  __device__ Address filter(int side) const { return result(2) + side * layout.filter_bytes; }
  __device__ Pipeline filters(int side) const {
    return {filter(side), kPanelBytes, layout.filter_stages, shared.filters[side]};
  }
  __device__ Pipeline sources() const {
    return {filter(sides), layout.stage_bytes, layout.stages, shared.sources, has_prologue()};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_item(const Body& body) const {
#pragma unroll 1
    for (int index = part; index < layout.tiles; index += layout.parts) {
      const Tile tile(layout, index);
#pragma unroll 1
      for (int i = 0; i < layout.phase_count; ++i)
        body(tile, layout.phases[i], i + 1 == layout.phase_count && index + layout.parts >= layout.tiles);
    }
  }

  const Convolution& conv;
  const Layout& layout;
  Shared& shared;
  int slab, part, sides;
};

// Walks through a block's steps in the order of the products; or only through those that open a tile of the source.
class Cursor {
 public:
  __device__ Cursor(const Share& share, bool only_opening)
      : layout_(share.layout), tile_(share.part), only_opening_(only_opening) {}

  __device__ bool exists() const { return tile_ < layout_.tiles; }
  __device__ Tile tile() const { return {layout_, static_cast<unsigned>(tile_)}; }
  __device__ const Tap& tap() const { return layout_.taps[tap_]; }
  __device__ int panel() const { return panel_; }
  __device__ bool in_first_phase() const { return first_tap_ == 0; }

  __device__ __forceinline__ void advance() {
    tap_ += only_opening_ ? tap().run : 1;
    if (tap_ < layout_.tap_count && !tap().opens_phase) return;
    if (++panel_ < layout_.panels) {
      tap_ = first_tap_;
      return;
    }
    panel_ = 0;
    if (tap_ == layout_.tap_count) {
      tap_ = 0;
      tile_ += layout_.parts;
    }
    first_tap_ = tap_;
  }

 private:
  const Layout& layout_;
  int tile_, panel_ = 0, tap_ = 0, first_tap_ = 0;
  bool only_opening_;
};

// One lane for each side of the filter, and one for the source. None waits, since that would hold up the others.
template <bool kForward>
__device__ __forceinline__ void copy_tiles(const Share& share, int lane) {
  const Layout& layout = share.layout;
  const bool source = lane == share.sides;
  const auto copy_filter = [&](Address to, Mbarrier done, int panel, const Tap& tap) {
    const int own = share.first_channel(lane);
    load(to, share.conv.filter, done, kForward ? panel * kPanel : own, tap.index, kForward ? own : panel * kPanel);
  };
  if (!source && layout.filter_stages == 0) {
    const Mbarrier ready{address_of(&share.shared.filter_ready[lane])};
    ready.arrive_expecting(layout.filter_bytes);
    Address to = share.filter(lane);
#pragma unroll 1
    for (int panel = 0; panel < layout.panels; ++panel) {
#pragma unroll 1
      for (int i = 0; i < layout.tap_count; ++i, to += kPanelBytes) copy_filter(to, ready, panel, layout.taps[i]);
    }
    return;
  }
  Pipeline pipeline = source ? share.sources() : share.filters(lane);
  const unsigned lanes = layout.filter_stages == 0 ? 1U << lane : (2U << share.sides) - 1;
  for (Cursor step(share, source); __any_sync(lanes, step.exists());) {
    if (!step.exists() || !pipeline.has_room()) continue;
    pipeline.fill(source ? layout.source.pixels * kPanelRowBytes : kPanelBytes, [&](Address to, Mbarrier done) {
      if (!source) return copy_filter(to, done, step.panel(), step.tap());
      const BoxCorner corner = step.tile().corner(layout.source, step.panel() * kPanel);
      load(to, share.conv.source[step.tap().plane], done, corner);
      if (share.conv.norm[Port::kDx] != nullptr) prefetch(share.conv.norm_x, corner);
    });
    step.advance();
  }
}

template <class T, bool kForward>
__device__ __forceinline__ void apply_prologue(const Share& share) {
  Pipeline sources = share.sources();
#pragma unroll 1
  for (Cursor step(share, true); step.exists(); step.advance()) {
    const Tile tile = step.tile();
    const Prologue<T> prologue(share.conv, tile, step.tap().plane, step.panel());
    if constexpr (kForward) {
      prologue.normalize(sources);
    } else {  // Each slab makes all of it, once for each phase.
      prologue.differentiate(sources, step.in_first_phase() && step.panel() % share.layout.slabs == share.slab);
    }
  }
}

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
        first_channel_(share.first_channel(side_)),
        sources_(share.sources()),
        filters_(share.filters(side_)),
        gradient_(conv_.launch, first_channel_) {}

  __device__ __forceinline__ void run() {
    if (layout_.filter_stages == 0) Mbarrier{address_of(&share_.shared.filter_ready[side_])}.wait(0);
    int item = 0, loads = 0, steps = 0;
    share_.for_each_item([&](const Tile& tile, const Phase& phase, bool last) {
      if (layout_.shares_source || item % 2 == own_) {
        sources_.seek(loads);
        if (layout_.filter_stages > 0) filters_.seek(steps);
        take(tile, phase, item == 0, last);
      }
      ++item;
      loads += layout_.panels * phase.loads;
      steps += layout_.panels * (phase.end_tap - phase.first_tap);
    });
    if (is_leader()) wait_for_stores();
    if (kForward ? conv_.launch.op.moments() == core::Moments::kNone : !kReadsX) return;
    (kForward ? statistics_.totals : gradient_.totals)
        .store(conv_.launch.workspace, layout_.shares_source ? share_.part : 2 * share_.part + own_, first_channel_,
               layout_.target.channels);
  }

 private:
  __device__ static bool is_leader() { return threadIdx.x % kWarpgroup == 0; }
  __device__ bool adds() const { return !kForward && conv_.launch.op.epilogue.accumulate; }
  __device__ Mbarrier ready() const { return {address_of(&share_.shared.result_ready[own_])}; }
  __device__ void await_result() {
    ready().wait(parity_);
    parity_ ^= 1;
  }

  // With several panels to a tile, the second warpgroup keeps a few steps behind the first, so that one multiplies
  // while the other finishes.
  __device__ bool staggers() const {
    return layout_.shares_source && layout_.phase_count == 1 && layout_.phases[0].loads == 1 &&
           layout_.tap_count > kEarlyStep && layout_.panels >= layout_.stages;
  }

  __device__ __forceinline__ void take(const Tile& tile, const Phase& phase, bool first, bool last) {
    const Address result = share_.result(own_);
    const BoxCorner corner = tile.corner(layout_.target, first_channel_);
    const auto fetch = [&](const CUtensorMap& map, bool wanted) {
      ready().arrive_expecting(wanted ? layout_.target.pixels * kPanelRowBytes : 0);
      if (wanted) load(result, map, ready(), corner);
    };
    Gates gates[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      gates[i] = Gates([&](int pixel) { return tile.pixel(layout_.target, phase.plane, 64 * i + pixel).row; },
                       conv_.launch.args[Port::kMask], first_channel_, layout_.target.channels);
    }

    // Out of turn, a stage's barrier could be two phases behind, and look complete.
    if (layout_.shares_source ? staggers() && own_ == 1 : !first) barrier_sync(kTurn + own_, kConsumers);
    const auto early = [&] {
      if (staggers() && own_ == 0) barrier_arrive(kTurn + 1, kConsumers);
      if (is_leader()) {
        wait_for_stores();
        fetch(adds() ? conv_.target[phase.plane] : conv_.x[phase.plane], adds() || kReadsX);
        if (adds() && kReadsX) prefetch(conv_.x[phase.plane], corner);
      }
      __syncwarp();
    };
    multiply(phase, early, [&] {
      if (!layout_.shares_source && !last) barrier_arrive(kTurn + 1 - own_, kConsumers);
    });

    await_result();
    if (adds()) {
      add_tile(own_block(result));
      if constexpr (kReadsX) {
        barrier_sync(kTileDone + own_, kWarpgroup);
        if (is_leader()) fetch(conv_.x[phase.plane], true);
        await_result();
      }
    }
    finish(own_block(result), gates);
    proxy_fence();
    barrier_sync(kTileDone + own_, kWarpgroup);
    if (is_leader()) store(conv_.target[phase.plane], result, corner);
  }

  // Calls early() a few steps in, and started() after the last.
  template <int kIndex = 0, class Early, class Started>
  __device__ __forceinline__ void multiply(const Phase& phase, const Early& early, const Started& started) {
    constexpr int kWidth = kWidths[kIndex];
    if constexpr (kWidth < 2 * kMostSums) {
      if (layout_.width > kWidth) return multiply<kIndex + 1>(phase, early, started);
    }
    const bool streams = layout_.filter_stages > 0;
    const int taps = phase.end_tap - phase.first_tap, steps = taps * layout_.panels;
    int used_source = kNothing, used_filter = kNothing;
    const auto release = [&] {
      if (used_source != kNothing) sources_.release(used_source);
      if (used_filter != kNothing) filters_.release(used_filter);
    };
    if (steps == 0) {
#pragma unroll
      for (float& sum : sums_) sum = 0;
    }
    pin(sums_);
    Address source = 0;
#pragma unroll 1
    for (int step = 0, panel = 0, index = phase.first_tap; step < steps; ++step) {
      const Tap& tap = layout_.taps[index];
      if (used_source != kNothing || step == 0) source = sources_.acquire();
      const Address filter = streams ? filters_.acquire()
                                     : share_.filter(side_) + (panel * layout_.tap_count + index) * kPanelBytes;
      const Address pixels = source + tap.offset * kPanelRowBytes;
      const auto start = [&](int slice) {
        wgmma<T, kWidth>(sums_, WgmmaDescriptor<kForward ? Sum::kAlongRows : Sum::kAcrossRows>(filter, slice),
                         WgmmaDescriptor<Sum::kAlongRows>(pixels, slice, layout_.group_rows), step > 0 || slice > 0);
      };
      if (layout_.source.channels - panel * kPanel > kPanel / 2) {
        run_products<4>(start);
      } else {
        run_products<2>(start);
      }
      await_products<1>();
      release();
      used_source = tap.run == 1 ? sources_.advance() : kNothing;
      used_filter = streams ? filters_.advance() : kNothing;
      if (step == kEarlyStep) early();
      if (++index < phase.end_tap) continue;
      index = phase.first_tap;
      ++panel;
    }
    started();
    if (steps <= kEarlyStep) early();
    await_products();
    release();
    pin(sums_);
  }

  __device__ __forceinline__ void add_tile(Address blocks) {
#pragma unroll
    for (int block = 0; block < kMostSums / 8; ++block) {
      if (16 * block >= layout_.width) break;
      Block addend;
      addend.load_transposed(blocks + block * kBlockBytes);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[8 * block + i] += addend.element<T>(i);
    }
  }

  // 64 pixels at a time. The others move up after each, so that the loop need not be unrolled.
  __device__ __forceinline__ void finish(Address blocks, Gates (&gates)[4]) {
    const int count = gates[0].count() + gates[1].count() + gates[2].count() + gates[3].count();
    if constexpr (kForward) statistics_.begin_tile(Block::of<T>(sums_));
#pragma unroll(kSums == GradientSums::kGeneral ? 1 : 4)
    for (int first = 0; first < 2 * kMostSums; first += 64) {
#pragma unroll
      for (int block = 0; block < 4; ++block, blocks += kBlockBytes) {
        if (first + 16 * block >= layout_.width) break;
        Block values;
        if constexpr (kForward) {
          values = Block::of<T>(sums_ + 8 * block);
          statistics_.add(values, gates[0].of_block(block));
        } else {
          if constexpr (kReadsX) values.load_transposed(blocks);
          values = gradient_.finish(sums_ + 8 * block, values, gates[0].of_block(block));
        }
        values.store_transposed(blocks);
      }
#pragma unroll
      for (int i = 0; i + 32 < kMostSums; ++i) sums_[i] = sums_[i + 32];
#pragma unroll
      for (int i = 0; i < 3; ++i) gates[i] = gates[i + 1];
    }
    if constexpr (kForward) statistics_.end_tile(__reduce_add_sync(~0U, count));
    if constexpr (kReadsX) gradient_.totals.end_tile();
  }

  const Share& share_;
  const Convolution& conv_;
  const Layout& layout_;
  int own_, side_, first_channel_, parity_ = 0;
  Pipeline sources_, filters_;
  ChannelStatistics<T> statistics_;
  ChannelGradient<T, kSums> gradient_;
  float sums_[kMostSums];
};

template <class T, bool kForward, GradientSums kSums>
__global__ void __launch_bounds__(kThreads, 1) convolution_kernel(const __grid_constant__ Convolution conv) {
  Shared& shared = shared_memory<Shared>();
  const Share share(conv, shared);
  const Layout& layout = conv.layout;
  if (threadIdx.x == kCopiers) {
    share.sources().init(share.sides * kWarpgroup / 32, kPrologueWarps);
    for (int i = 0; i < 2; ++i) {
      share.filters(i).init(kWarpgroup / 32);
      Mbarrier{address_of(&shared.filter_ready[i])}.init(1);
      Mbarrier{address_of(&shared.result_ready[i])}.init(1);
    }
  }
  for (int i = 0; i < layout.stages; ++i)
    clear_end(pointer_to<std::byte>(share.filter(share.sides) + i * layout.stage_bytes), layout.source);
  proxy_fence();
  __syncthreads();
  gpu::await_predecessor();
  if (threadIdx.x < kConsumers) {
    raise_registers<200>();
    Consumer<T, kForward, kSums>(share).run();
  } else {
    lower_registers<104>();
    if (threadIdx.x < kCopiers) {
      if (share.has_prologue()) apply_prologue<T, kForward>(share);
    } else if (const int lane = threadIdx.x % 32; lane <= share.sides) {
      copy_tiles<kForward>(share, lane);
    }
  }
}

template <class T>
auto kernel_for(const core::Op& op) {
  using enum GradientSums;
  if (op.kind == core::OpKind::kConvForward) return convolution_kernel<T, true, kNone>;
  if (gradient_sums_of(op) == kNone) return convolution_kernel<T, false, kNone>;
  return gradient_sums_of(op) == kRelu ? convolution_kernel<T, false, kRelu> : convolution_kernel<T, false, kGeneral>;
}

}  // namespace

void launch_convolution(const Convolution& conv) {
  const core::Op& op = conv.launch.op;
  const auto kernel = op.dtype == DType::kF16 ? kernel_for<__half>(op) : kernel_for<__nv_bfloat16>(op);
  start_large(conv.launch, kernel, {conv.layout.parts * conv.layout.slabs, kThreads, sizeof(Shared)}, conv);
}

}  // namespace twinfuse::native::hopper_halo
