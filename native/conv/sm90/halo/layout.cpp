#include "native/conv/sm90/halo/layout.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "native/conv/axis.hpp"
#include "ops/options.hpp"

namespace twinfuse::native::hopper_halo {
namespace {

using core::Geometry;
using core::OpKind;

constexpr int kGroup = 8, kWidest = 256;  // The latter is also the longest side of a copy's box.
constexpr std::size_t kOffered = 2;
constexpr int kFewestFilterStages = 4, kMostResidentBytes = 9 * kPanelBytes;

// The offset of a tap within its plane of the source, whose step is 1 or 2.
int offset_in_plane(const Axis& axis, int offset) { return offset >> (axis.step - 1); }
int first_in_plane(const Axis& axis) { return offset_in_plane(axis, axis.first); }
int border(const Axis& axis) {
  return offset_in_plane(axis, axis.first + axis.reach - 1) - first_in_plane(axis);
}

// Lines that are whole may share their borders, as far as both are padding.
int flat_pitch(const Axis& across) {
  const int first = first_in_plane(across), apart = across.cells + border(across);
  const int shared = std::max({ceil_div(across.source, across.step) - first, apart + first, across.cells});
  return std::min(shared, apart);
}

int tile_bytes(int pixels) { return ceil_div(pixels, kGroup) * kGroup * kPanelRowBytes; }

// To a 1x1 convolution, all pixels are one line.
Geometry straightened(Geometry g) {
  if (!g.is_pointwise()) return g;
  g.w = g.rows();
  g.n = g.h = 1;
  return g;
}

// Zero if no whole groups fill whole Packs within a panel.
int bundle_of(const Geometry& g) {
  if (g.groups == 1) return kPanel;
  const auto step = static_cast<int>(std::lcm<std::int64_t>(g.c / g.groups, kVector));
  return kPanel / step * step;
}

class Planner {
 public:
  Planner(const core::Op& op, Change change, int multiprocessors)
      : op_(op),
        g_(straightened(op.shape)),
        backward_(op.kind != OpKind::kConvForward),
        weights_(op.kind == OpKind::kWeightGrad),
        change_(change),
        multiprocessors_(multiprocessors),
        down_(Axis::down(g_, backward_)),
        across_(Axis::across(g_, backward_)) {}

  std::vector<Layout> best() {
    const int pitch = flat_pitch(across_);
    consider_lines(across_.cells, pitch, pitch);
    if (border(across_) > 0) {
      consider_lines(kGroup, kGroup + border(across_), kGroup);
    } else {
      for (const int columns : kWidths) consider_lines(columns, columns, columns);
    }
    std::multimap<double, Layout> by_time;
    for (const auto& [kind, estimate] : best_) by_time.insert(estimate);
    std::vector<Layout> layouts;
    for (const auto& [time, layout] : by_time) {
      if (layouts.size() < kOffered) layouts.push_back(layout);
    }
    return layouts;
  }

 private:
  void consider_lines(int columns, int source_pitch, int target_pitch) {
    const int most_lines = (kWidest + target_pitch - columns) / target_pitch;
    for (const int rows : even_cuts(down_.cells, most_lines)) {
      for (const int images : even_cuts(static_cast<int>(g_.n), most_lines / rows)) {
        Layout layout = with_tile(images, rows, columns, source_pitch, target_pitch);
        if (source_pitch > kWidest || layout.source.lines > kWidest) continue;
        list_taps(layout);
        if (!(weights_ ? share_out_gradient(layout) : share_out(layout))) continue;
        const double time = weights_ ? gradient_cycles(layout) : cycles(layout);
        const auto [place, fresh] = best_.try_emplace({layout.width, layout.group_rows}, time, layout);
        if (time < place->second.first) place->second = {time, layout};
      }
    }
  }

  Layout with_tile(int images, int rows, int columns, int source_pitch, int target_pitch) const {
    Layout layout{};
    layout.images = static_cast<int>(g_.n);
    layout.tile_images = Divisor(images);
    layout.tile_rows = rows;
    layout.tile_columns = columns;
    layout.tiles_down = Divisor(ceil_div(down_.cells, rows));
    layout.tiles_across = Divisor(ceil_div(across_.cells, columns));
    layout.tiles =
        ceil_div(g_.n, images) * static_cast<int>(layout.tiles_down.value() * layout.tiles_across.value());
    const int wanted = (rows * images - 1) * target_pitch + columns, lines = rows + border(down_);
    layout.width = weights_ ? 16 * ceil_div(wanted, 16) : *std::ranges::lower_bound(kWidths, wanted);
    layout.group_rows = source_pitch == target_pitch ? kGroup : source_pitch;
    const int pixels = lines * images * source_pitch;
    const int read = (layout.width / kGroup - 1) * layout.group_rows + kGroup +
                     border(down_) * images * source_pitch + border(across_);
    layout.source = {down_.source,
                     across_.source,
                     static_cast<int>(backward_ ? g_.k : g_.c),
                     down_.step,
                     across_.step,
                     first_in_plane(down_),
                     first_in_plane(across_),
                     lines,
                     Divisor(source_pitch),
                     pixels,
                     tile_bytes(std::max(pixels, read))};
    layout.target = {down_.target,
                     across_.target,
                     static_cast<int>(backward_ ? g_.c : g_.k),
                     down_.phases,
                     across_.phases,
                     0,
                     0,
                     rows,
                     Divisor(target_pitch),
                     rows * images * target_pitch,
                     tile_bytes(std::max(
                         rows * images * target_pitch,
                         weights_ ? layout.width : ceil_div(layout.width, kEpilogueBatch) * kEpilogueBatch))};
    layout.grouped = g_.groups > 1;
    layout.bundle = bundle_of(g_);
    layout.panels = layout.grouped ? 1 : panels_for(layout.source.channels);
    return layout;
  }

  void list_taps(Layout& layout) const {
    const auto line = static_cast<int>(layout.tile_images.value() * layout.source.pitch.value());
    for (int target = 0; target < down_.phases * across_.phases; ++target) {
      Phase phase{target, layout.tap_count, layout.tap_count, layout.load_count};
      for (int source = 0; source < down_.step * across_.step; ++source) {
        const int first = phase.end_tap;
        for (const Axis::Tap& r : down_.taps) {
          for (const Axis::Tap& s : across_.taps) {
            const int plane = (r.offset & (down_.step - 1)) * across_.step + (s.offset & (across_.step - 1));
            if (r.phase * across_.phases + s.phase != target || plane != source) continue;
            const int offset = (offset_in_plane(down_, r.offset) - layout.source.top) * line +
                               offset_in_plane(across_, s.offset) - layout.source.left;
            layout.taps[phase.end_tap++] = {static_cast<std::uint16_t>(offset),
                                            static_cast<std::uint8_t>(r.index * g_.s + s.index),
                                            static_cast<std::uint8_t>(source)};
          }
        }
        if (phase.end_tap == first) continue;
        for (int i = first; i < phase.end_tap; ++i) layout.taps[i].run = phase.end_tap - i;
        layout.taps[phase.first_tap].opens_phase = true;
        ++layout.load_count;
      }
      layout.tap_count = phase.end_tap;
      // Adding nothing changes nothing.
      const bool only_adds = op_.epilogue == core::Epilogue{.accumulate = true};
      if (phase.end_tap > phase.first_tap || !only_adds) layout.phases[layout.phase_count++] = phase;
    }
  }

  // Returns whether it fits.
  bool share_out(Layout& layout) const {
    layout.shares_source = layout.target.channels > kPanel && !layout.grouped;
    const int sides = layout.shares_source ? 2 : 1, whole = layout.panels * layout.tap_count * kPanelBytes;
    layout.slabs = panels_for(layout.target.channels, sides * layout.bundle);
    layout.parts = std::clamp(multiprocessors_ / layout.slabs, 1, layout.tiles);
    const bool resident = sides * whole <= kMostResidentBytes;
    const int room =
        kMemory - 2 * layout.target.bytes - (change_ == Change::kNormGradient ? layout.source.bytes : 0);
    layout.stage_bytes = layout.source.bytes;
    layout.stages =
        std::min((room - sides * (resident ? whole : kFewestFilterStages * kPanelBytes)) / layout.stage_bytes,
                 kMostStages);
    const int left = (room - layout.stages * layout.stage_bytes) / sides;
    layout.filter_stages = resident ? 0 : std::min(left / kPanelBytes, kMostStages);
    layout.filter_bytes = resident ? whole : layout.filter_stages * kPanelBytes;
    return layout.stages >= 2;
  }

  // A block takes 64 channels of x and 64 of dy. Each stage has a tile of dy, and one of each plane of x.
  bool share_out_gradient(Layout& layout) const {
    layout.slabs = panels_for(layout.target.channels, layout.bundle) * layout.panels;
    layout.parts = std::clamp(multiprocessors_ / layout.slabs, 1, layout.tiles);
    layout.stage_bytes = layout.source.bytes + layout.phase_count * layout.target.bytes;
    layout.stages = std::min(kMemory / layout.stage_bytes, kMostStages);
    return layout.stages >= 2;
  }

  // A multiprocessor gets this many bytes from the L2 cache in a cycle, and waits this long for the first.
  static constexpr double kBytesPerCycle = 32, kLatency = 1500;
  static constexpr double kTileCycles = 400;  // Lost between one tile and the next.

  double rounds(const Layout& layout) const {
    return ceil_div(layout.tiles, layout.parts) *
           ceil_div(std::int64_t{layout.parts} * layout.slabs, multiprocessors_);
  }

  // What bounds a tile, with a little of the rest. Narrow products wait for shared memory.
  double cycles(const Layout& layout) const {
    const int sides = layout.shares_source ? 2 : 1;
    const int loads = layout.load_count * layout.panels;
    const double products = 1.0 * sides * layout.tap_count *
                            ceil_div(std::min(layout.source.channels, layout.panels * kPanel), 16) *
                            std::max(layout.width / 2.0, 24 + layout.width / 3.0);
    const double load = layout.source.pixels * kPanelRowBytes / kBytesPerCycle;
    const int filter = layout.filter_stages > 0 ? layout.panels * layout.tap_count * kPanelBytes : 0;
    const double moving =
        loads * load + sides * (filter + layout.phase_count * layout.target.bytes) / kBytesPerCycle;
    const double changing = prologue_cycles(layout.source);
    const double waiting = loads * std::max(changing, (kLatency + load + changing) / layout.stages);
    return rounds(layout) * (std::max({products, moving, waiting}) + (products + moving + waiting) / 8 +
                             layout.phase_count * kTileCycles);
  }

  double prologue_cycles(const Box& box) const {
    constexpr double kBatchCycles[] = {0, 1500, 2000};  // Running products slow all other arithmetic.
    return ceil_div(box.pixels, kPrologueBatch) * kBatchCycles[static_cast<int>(change_)];
  }

  double gradient_cycles(const Layout& layout) const {
    const double products = 9 * 32 * layout.width / 16.0;
    const double moving =
        (layout.source.pixels + layout.phase_count * layout.target.pixels) * kPanelRowBytes / kBytesPerCycle;
    const double changing = layout.phase_count * prologue_cycles(layout.target);
    const double waiting = std::max(changing, (kLatency + moving + changing) / (layout.stages - 1));
    return rounds(layout) * (std::max({products, moving, waiting}) + (products + moving + waiting) / 8);
  }

  const core::Op& op_;
  Geometry g_;
  bool backward_, weights_;
  Change change_;
  int multiprocessors_;
  Axis down_, across_;
  std::map<std::pair<int, int>, std::pair<double, Layout>> best_;  // For each width, flat and in strips.
};

}  // namespace

std::vector<Layout> lay_out(const core::Op& op, Change change, int multiprocessors) {
  constexpr int kFarthest = 64;  // No tile with a wider border fits.
  const Geometry& g = op.shape;
  const bool has_empty_planes = g.h < g.stride_h || g.w < g.stride_w || g.n == 0;
  if (std::max(g.stride_h, g.stride_w) > 2 || g.r * g.s > kMostTaps || has_empty_planes ||
      std::max((g.r - 1) * g.dilation_h, (g.s - 1) * g.dilation_w) > kFarthest)
    return {};
  // Depthwise and narrower groups would leave too much of each product idle.
  constexpr int kNarrowestGroup = 4;
  if (g.groups > 1 && (g.c != g.k || g.c / g.groups < kNarrowestGroup || bundle_of(g) == 0 ||
                       (op.has_mask() && bundle_of(g) % 16 != 0)))
    return {};
  return Planner(op, change, multiprocessors).best();
}

}  // namespace twinfuse::native::hopper_halo
