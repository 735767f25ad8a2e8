#include "native/conv/halo/layout.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "native/conv/axis.hpp"

namespace twinfuse::native::halo {
namespace {

using core::Geometry;
using core::OpKind;

constexpr int kPackBytes = 2 * kVector, kBanks = 8;  // As many Packs fill all banks.
constexpr int kMostBundlePacks = 8, kMostSlabPacks = 16, kMostCells = 2048;
constexpr int kSumBytes = 32 << 10;  // In which a block adds up its threads' sums.
constexpr int kNeverFits = 1 << 30;
constexpr int kMostSlabs = 65535;  // Of a grid's second axis.

Side source_side(const Axis& axis, int tile) {
  return {axis.source,
          axis.first,
          tile * axis.step,
          axis.step - 1,
          0,
          0,
          Divisor((tile - 1) * axis.step + axis.reach)};
}

Side target_side(const Axis& axis, int tile) {
  return {
      axis.target, 0, tile * axis.phases, axis.phases - 1, 0, 0, Divisor(std::int64_t{tile} * axis.phases)};
}

// The least from `pitch` on that falls into the same bank as `like`.
int in_bank_of(int pitch, int like) { return pitch + ((like - pitch) % kBanks + kBanks) % kBanks; }

int stored_length(const Side& side) { return ceil_div(side.length.value(), 1 << side.split); }

class Planner {
 public:
  Planner(const core::Op& op, int stages)
      : g_(op.shape),
        backward_(op.kind == OpKind::kDataGrad),
        weights_(op.kind == OpKind::kWeightGrad),
        down_(Axis::down(g_, backward_)),
        across_(Axis::across(g_, backward_)) {
    base_.stages = stages;
  }

  std::optional<Layout> best(const gpu::Hardware& hardware) {
    if (!bundle() || !list_chunks()) return std::nullopt;
    choose_jobs();
    const int widest = std::max(base_.source.bundle_packs, base_.target.bundle_packs);
    for (const int slab : even_cuts(base_.bundles, kMostSlabPacks / widest)) {
      for (const int columns : even_cuts(across_.cells, kMostCells)) {
        for (const int rows : even_cuts(down_.cells, kMostCells / columns)) {
          const bool whole = rows == down_.cells && columns == across_.cells;
          for (const int images : even_cuts(base_.images, whole ? kMostCells / columns / rows : 1))
            consider(with_tile(slab, images, rows, columns), hardware);
        }
      }
    }
    if (best_) place_chunks(*best_);
    return best_;
  }

 private:
  bool bundle() {
    const std::int64_t c = g_.c / g_.groups, k = g_.k / g_.groups;
    const std::int64_t groups = kVector / std::gcd(std::gcd(c, k), kVector);
    if (g_.groups % groups != 0 || std::max(c, k) * groups > std::int64_t{kMostBundlePacks} * kVector)
      return false;
    base_.images = static_cast<int>(g_.n);
    base_.bundles = static_cast<int>(g_.groups / groups);
    base_.group_c = Divisor(c);
    base_.group_k = Divisor(k);
    base_.taps = g_.r * g_.s;
    base_.source.bundle_packs = static_cast<int>((backward_ ? k : c) * groups / kVector);
    base_.target.bundle_packs = static_cast<int>((backward_ ? c : k) * groups / kVector);
    for (Box* box : {&base_.source, &base_.target}) box->row_packs = box->bundle_packs * base_.bundles;
    return true;
  }

  int phases() const { return down_.phases * across_.phases; }

  bool list_chunks() {
    if (base_.taps * base_.source.bundle_packs + phases() > kMostChunks) return false;
    const auto add = [&](int tap, int pack, std::pair<int, int> offset) {
      base_.chunks[offsets_.size()] = {static_cast<std::uint8_t>(tap), static_cast<std::uint8_t>(pack)};
      offsets_.push_back(offset);
    };
    for (int phase = 0; phase < phases(); ++phase) {
      for (const Axis::Tap& r : down_.taps) {
        for (const Axis::Tap& s : across_.taps) {
          if (r.phase * across_.phases + s.phase != phase) continue;
          for (int pack = 0; pack < base_.source.bundle_packs; ++pack)
            add(r.index * g_.s + s.index, pack, {r.offset - down_.first, s.offset - across_.first});
        }
      }
      if (offsets_.size() % 2 != 0) add(kNoTap, 0, offsets_.back());
      base_.pairs = base_.first_pair[phase + 1] = static_cast<int>(offsets_.size() / 2);
    }
    return true;
  }

  void place_chunks(Layout& layout) const {
    for (std::size_t i = 0; i < offsets_.size(); ++i) {
      const auto offset =
          static_cast<std::uint32_t>(layout.source.down.place(offsets_[i].first) +
                                     layout.source.across.place(offsets_[i].second) + layout.chunks[i].pack);
      layout.pair_offsets[i / 2] |= offset << (i % 2 * 16);
    }
  }

  void choose_jobs() {
    base_.job_packs = 4;
    while (base_.target.bundle_packs % base_.job_packs != 0) --base_.job_packs;
    base_.job_pairs = base_.job_packs == 1 && base_.pairs > kFewPairs ? kManyPairs : kFewPairs;
    base_.jobs_across = Divisor(base_.target.bundle_packs / base_.job_packs);
    base_.jobs_down = Divisor(weights_ ? ceil_div(base_.pairs, base_.job_pairs) : phases());
  }

  static int jobs(const Layout& layout) {
    return layout.slab_bundles * static_cast<int>(layout.jobs_down.value() * layout.jobs_across.value());
  }

  // Neighbouring cells lie an odd number of Packs apart, counted round the banks, also from row to row.
  static void pitch(Box& box, const Layout& layout, int least_plane) {
    const auto columns = static_cast<int>(layout.tile_columns.value()),
               rows = static_cast<int>(layout.tile_rows.value()),
               images = static_cast<int>(layout.tile_images.value());
    box.across.pitch = layout.slab_bundles * box.bundle_packs | 1;
    box.down.pitch = in_bank_of(stored_length(box.across) * box.across.pitch, columns * box.across.pitch);
    box.image_pitch = in_bank_of(stored_length(box.down) * box.down.pitch, rows * box.down.pitch);
    box.across.odd = std::max(images * box.image_pitch, least_plane * box.across.pitch);
    box.down.odd = box.across.odd << box.across.split;
    box.size = box.down.odd << box.down.split;
    box.pixels = images * static_cast<int>(box.down.length.value() * box.across.length.value());
  }

  Layout with_tile(int slab, int images, int rows, int columns) const {
    Layout layout = base_;
    layout.slab_bundles = slab;
    layout.slabs = ceil_div(layout.bundles, slab);
    layout.tile_images = Divisor(images);
    layout.tile_rows = Divisor(rows);
    layout.tile_columns = Divisor(columns);
    const int at_once = weights_ ? 16 : kCellsAtOnce;
    layout.cells = ceil_div(std::int64_t{images} * rows * columns, at_once) * at_once;
    layout.tiles_down = Divisor(ceil_div(down_.cells, rows));
    layout.tiles_across = Divisor(ceil_div(across_.cells, columns));
    layout.tiles =
        ceil_div(g_.n, images) * static_cast<int>(layout.tiles_down.value() * layout.tiles_across.value());
    layout.source.down = source_side(down_, rows);
    layout.source.across = source_side(across_, columns);
    layout.target.down = target_side(down_, rows);
    layout.target.across = target_side(across_, columns);
    pitch(layout.source, layout, 0);
    pitch(layout.target, layout, layout.cells);
    layout.splits = weights_ ? std::max(kWarps / jobs(layout), 1) : 1;
    layout.job_blocks = weights_ ? ceil_div(jobs(layout), kWarps) : 1;

    // A pair's filter for one Pack of the target has 8 bytes for each lane.
    const int filter = weights_ ? 0 : slab * layout.pairs * layout.target.bundle_packs * 32 * 8 / kPackBytes;
    layout.target_at = layout.stages * layout.source.size;
    layout.filter_at = layout.target_at + (weights_ ? layout.stages : 1) * layout.target.size;
    layout.places_at = layout.filter_at + filter;
    const std::int64_t bytes = std::int64_t{layout.places_at} * kPackBytes + std::int64_t{layout.cells} * 2;
    layout.shared_bytes = static_cast<int>(std::clamp<std::int64_t>(bytes, kSumBytes, kNeverFits));
    return layout;
  }

  // Of one tile, in cycles of a multiprocessor: for the sectors that it moves, the reads of shared memory
  // that its products take, and the waits between them.
  double cycles(const Layout& layout) const {
    constexpr double kPerPack = 0.8, kPerPixel = 1.6, kWaits = 1000;
    const auto moving = [&](const Box& box) {
      return box.pixels *
             (kPerPack * layout.slab_bundles * box.bundle_packs + (layout.slabs > 1 ? kPerPixel : 0));
    };
    const int rounds = weights_ ? ceil_div(layout.cells / 16, layout.splits)
                                : ceil_div(std::int64_t{layout.cells} / kCellsAtOnce * jobs(layout), kWarps);
    const int reads = weights_ ? 4 * layout.job_pairs + 2 * layout.job_packs
                               : layout.pairs * (16 + 2 * layout.job_packs) / phases() + 8 * layout.job_packs;
    return moving(layout.source) + moving(layout.target) + kWarps * rounds * reads + kWaits;
  }

  // Two blocks share a multiprocessor if they fit. One alone leaves it idle while it waits.
  void consider(Layout layout, const gpu::Hardware& hardware) {
    constexpr double kAlone = 1.5;
    const int resident = std::min(hardware.resident_blocks(layout.shared_bytes), 2);
    if (resident == 0 || layout.slabs > kMostSlabs) return;
    const int blocks = layout.slabs * layout.job_blocks, places = resident * hardware.multiprocessors;
    layout.parts = std::clamp(places / blocks, 1, layout.tiles);
    const double start = layout.places_at - layout.filter_at;
    const double time = (start + ceil_div(layout.tiles, layout.parts) * cycles(layout)) *
                        ceil_div(blocks, places) * (resident == 1 ? kAlone : resident);
    if (time >= least_) return;
    least_ = time;
    best_ = layout;
  }

  const Geometry& g_;
  bool backward_, weights_;
  Axis down_, across_;
  Layout base_{};
  std::vector<std::pair<int, int>> offsets_;  // Of each chunk, down and across.
  std::optional<Layout> best_;
  double least_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::optional<Layout> lay_out(const core::Op& op, int stages, const gpu::Hardware& hardware) {
  constexpr int kFarthest = 64;  // No tile with a wider border fits.
  const Geometry& g = op.shape;
  if (std::max(g.stride_h, g.stride_w) > 2 ||
      std::max((g.r - 1) * g.dilation_h, (g.s - 1) * g.dilation_w) > kFarthest || g.rows() == 0)
    return std::nullopt;
  return Planner(op, stages).best(hardware);
}

}  // namespace twinfuse::native::halo
