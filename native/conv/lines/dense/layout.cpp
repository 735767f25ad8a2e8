#include "native/conv/lines/dense/layout.hpp"

#include <algorithm>

namespace twinfuse::native::lines::dense {
namespace {

Layout with_stacks(const core::Op& op, int blocks, int stacks) {
  const core::Geometry& g = op.shape;
  const bool forward = op.kind == core::OpKind::kConvForward;
  const int pitch = forward ? ceil_div(g.w, kResultPixels) * kResultPixels : static_cast<int>(g.w),
            strips = ceil_div(std::int64_t{stacks} * pitch, kLinePixels), images = ceil_div(g.n, stacks),
            groups = static_cast<int>(g.groups), block_pieces = forward ? kWarps : kWarps / kTeamWarps,
            pieces = std::max(blocks / groups, 1) * block_pieces;
  const std::int64_t stack_lines = images * (g.h + 1);
  const int lines = std::max(ceil_div(stack_lines - 1, std::max(pieces / strips, 1)), kFewestLines);
  return {.packs = static_cast<unsigned>(g.c / kVector),
          .width = static_cast<unsigned>(g.w),
          .row_packs = static_cast<unsigned>(g.w * g.c / kVector),
          .end = static_cast<unsigned>(g.rows() * g.c / kVector),
          .stack = Stack(g.h),
          .stacks = static_cast<unsigned>(stacks),
          .stack_rows = static_cast<unsigned>(images * g.h),
          .stack_lines = static_cast<int>(stack_lines),
          .all_lines = static_cast<int>(g.n * (g.h + 1)),
          .pitch = Divisor(pitch),
          .strips = Divisor(strips),
          .lines = static_cast<unsigned>(lines),
          .groups = groups,
          .parts = ceil_div(std::int64_t{strips} * ceil_div(stack_lines - 1, lines), block_pieces)};
}

}  // namespace

Layout lay_out(const core::Op& op, int multiprocessors) {
  // Several waves can pay where the groups do not divide the multiprocessors.
  constexpr int kMostWaves = 3, kStepsToStartAndEnd = 16;
  const auto cost = [&](const Layout& layout) {
    const int waves = ceil_div(std::int64_t{layout.groups} * layout.parts, multiprocessors);
    return std::pair{std::int64_t{waves} * (layout.lines + kStepsToStartAndEnd), layout.parts};
  };
  Layout best = with_stacks(op, multiprocessors, 1);
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    for (int stacks = 1; stacks <= std::min<std::int64_t>(op.shape.n, kLinePixels); ++stacks)
      best = std::ranges::min(best, with_stacks(op, waves * multiprocessors, stacks), {}, cost);
  }
  return best;
}

}  // namespace twinfuse::native::lines::dense
