// How a block of the halo convolution shares out its memory and its work, and the warps that bring its
// factors.
#pragma once

#include "native/conv/sm90/halo/prologue.cuh"

namespace twinfuse::native::hopper_halo {

// The two results' tiles, the filters, the sources, and a norm's x.
struct ConvolutionMemory {
  alignas(1024) std::byte tiles[kMemory];
  Pipeline::Barriers sources, filters[2];
  std::uint64_t filter_ready, result_ready[2], norm_x_free;
};

struct Share {
  __device__ Share(const Convolution& of, ConvolutionMemory& memory)
      : conv(of),
        layout(of.layout),
        shared(memory),
        slab(blockIdx.x % layout.slabs),
        part(blockIdx.x / layout.slabs),
        sides(layout.shares_source ? 2 : 1) {}

  __device__ ChannelRange target_panel(int side) const {
    return panel_of(layout, layout.target, slab * sides + side);
  }
  __device__ ChannelRange source_panel(int panel) const {
    return panel_of(layout, layout.source, layout.grouped ? slab : panel);
  }
  __device__ bool differentiates() const { return conv.norm.exists(); }
  __device__ bool has_prologue() const { return conv.launch.op.prologue.affine || differentiates(); }

  __device__ Address result(int warpgroup) const {
    return address_of(shared.tiles) + warpgroup * layout.target.bytes;
  }
  __device__ Address filter(int side) const { return result(2) + side * layout.filter_bytes; }
  __device__ Address source(int stage) const { return filter(sides) + stage * layout.stage_bytes; }
  __device__ Address norm_x() const { return source(layout.stages); }

  __device__ Pipeline filters(int side) const {
    return {filter(side), kPanelBytes, layout.filter_stages, shared.filters[side]};
  }
  __device__ Pipeline sources() const {
    return {source(0), layout.stage_bytes, layout.stages, shared.sources, has_prologue()};
  }
  __device__ Mbarrier filter_ready() const { return {address_of(&shared.filter_ready)}; }
  __device__ Mbarrier result_ready(int warpgroup) const {
    return {address_of(&shared.result_ready[warpgroup])};
  }
  __device__ Mbarrier norm_x_free() const { return {address_of(&shared.norm_x_free)}; }

  // By one thread, before the block synchronizes.
  __device__ void init() const {
    sources().init(sides * kWarpgroup / 32, kPrologueWarps);
    filter_ready().init(1);
    norm_x_free().init(kPrologueWarps);
    for (int i = 0; i < 2; ++i) {
      filters(i).init(kWarpgroup / 32);
      result_ready(i).init(1);
    }
  }

  const Convolution& conv;
  const Layout& layout;
  ConvolutionMemory& shared;
  int slab, part, sides;
};

// Walks through a block's steps in the order of the products; or only through those that open a tile of the
// source.
template <bool kOnlyOpening>
class Cursor {
 public:
  __device__ explicit Cursor(const Share& share, bool wanted = true)
      : layout_(share.layout), tile_(wanted ? share.part : layout_.tiles) {}

  __device__ bool exists() const { return tile_ < layout_.tiles; }
  __device__ Tile tile() const { return {layout_, static_cast<unsigned>(tile_)}; }
  __device__ const Tap& tap() const { return layout_.taps[tap_]; }
  __device__ int panel() const { return panel_; }
  __device__ bool in_first_phase() const { return first_tap_ == 0; }

  __device__ __forceinline__ void advance() {
    tap_ += kOnlyOpening ? tap().run : 1;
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
};

class SourceFeed {
 public:
  __device__ explicit SourceFeed(const Share& share)
      : share_(share), step_(share), pipeline_(share.sources()) {}

  __device__ bool has_more() const { return step_.exists(); }
  __device__ bool has_room() const {
    return pipeline_.has_room() && (!share_.differentiates() || share_.norm_x_free().is_done(parity_));
  }

  __device__ __forceinline__ void copy() {
    const Convolution& conv = share_.conv;
    const bool both = share_.differentiates();
    if (both) share_.norm_x_free().wait(parity_);
    parity_ ^= 1;
    const BoxCorner own = corner();
    pipeline_.fill((both ? 2 : 1) * copied_bytes(conv.layout, conv.layout.source),
                   [&](Address to, Mbarrier done) {
                     load(to, conv.source[step_.tap().plane], done, own);
                     if (both) load(share_.norm_x(), conv.norm_x, done, own);
                   });
    step_.advance();
    // With the filter in shared memory, a tile's products are too brief to cover the wait for the next x.
    if (!has_more() || !both || conv.layout.filter_stages > 0) return;
    const BoxCorner next = corner();
    prefetch(conv.source[step_.tap().plane], next);
    prefetch(conv.norm_x, next);
  }

 private:
  __device__ BoxCorner corner() const {
    return step_.tile().corner(share_.layout.source, share_.source_panel(step_.panel()).first);
  }

  const Share& share_;
  Cursor<true> step_;
  Pipeline pipeline_;
  int parity_ = 1;
};

template <bool kForward>
__device__ __forceinline__ void load_filter(const Share& share, int side, Address to, Mbarrier done,
                                            int panel, const Tap& tap) {
  const int own = (share.slab * share.sides + side) * kPanel, summed = panel * kPanel;
  const bool row_is_own = kForward || share.layout.grouped;
  load(to, share.conv.filter, done, row_is_own ? summed : own, tap.index, row_is_own ? own : summed);
}

// By one thread.
template <bool kForward>
__device__ __forceinline__ void copy_tiles(const Share& share) {
  const Layout& layout = share.layout;
  SourceFeed source(share);
  if (layout.filter_stages == 0) {
    share.filter_ready().arrive_expecting(share.sides * layout.filter_bytes);
#pragma unroll 1
    for (int i = 0; i < share.sides * layout.panels * layout.tap_count; ++i) {
      const int panel = i / layout.tap_count;
      load_filter<kForward>(share, panel / layout.panels, share.filter(0) + i * kPanelBytes,
                            share.filter_ready(), panel % layout.panels, layout.taps[i % layout.tap_count]);
    }
    while (source.has_more()) source.copy();
    return;
  }
  // It waits for none of the three pipelines, since that would hold up the others.
  Cursor<false> steps[] = {Cursor<false>(share), Cursor<false>(share, share.sides > 1)};
  Pipeline filters[] = {share.filters(0), share.filters(1)};
  while (source.has_more() || steps[0].exists() || steps[1].exists()) {
    const bool room[] = {filters[0].has_room(), filters[1].has_room(), source.has_room()};
    if (room[2] && source.has_more()) source.copy();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!room[side] || !steps[side].exists()) continue;
      filters[side].fill_now(kPanelBytes, [&](Address to, Mbarrier done) {
        load_filter<kForward>(share, side, to, done, steps[side].panel(), steps[side].tap());
      });
      steps[side].advance();
    }
  }
}

template <class T, bool kForward>
__device__ __forceinline__ void apply_prologue(const Share& share) {
  const Layout& layout = share.layout;
  Pipeline sources = share.sources();
#pragma unroll 1
  for (Cursor<true> step(share); step.exists(); step.advance()) {
    const Tile tile = step.tile();
    if constexpr (kForward) {
      const NormPrologue<T> prologue(share.conv.launch, layout.source, share.source_panel(step.panel()));
      sources.change([&](Address stage) { prologue.apply(stage, tile, step.tap().plane); });
    } else {  // Each slab makes all of it, once for each phase.
      const GradientPrologue<T> prologue(share.conv.norm, layout.source, share.source_panel(step.panel()));
      const bool writes =
          step.in_first_phase() && (layout.grouped || step.panel() % layout.slabs == share.slab);
      sources.change([&](Address stage) { prologue.apply(stage, share.norm_x(), tile, 0, writes); });
      if (threadIdx.x % 32 == 0) share.norm_x_free().arrive();
    }
  }
}

}  // namespace twinfuse::native::hopper_halo
