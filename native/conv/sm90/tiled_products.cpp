#include "native/conv/sm90/tiled_products.hpp"

#include <algorithm>

namespace twinfuse::native {

std::vector<core::Candidate> tiled_products_candidates(const core::Op& whole, const gpu::Hardware& hardware) {
  using core::Port;
  const std::vector<core::Member> members = core::members(whole);
  const core::Op &first = members.front().op, &op = members.back().op;
  const core::Geometry& g = op.shape;
  const bool after_tail = first.kind == core::OpKind::kTail && op.gram &&
                          whole.companion.link == core::Link::kResult &&
                          first.epilogue == core::Epilogue{.activation = core::kRelu, .pivoted = true};
  if ((op.kind != core::OpKind::kWeightGrad && op.kind != core::OpKind::kProducts) || !g.is_pointwise() ||
      first.half_scale || (whole.is_group() && !after_tail))
    return {};
  // A part that is any shorter writes more than it reads.
  constexpr int kFewestSteps = 4;
  TiledProducts layout{.k = static_cast<int>(g.k),
                       .c = static_cast<int>(g.c),
                       .tile_columns = g.c > kPanel ? 2 * kPanel : kPanel,
                       .gram = op.gram};
  layout.row_tiles = panels_for(g.k, 2 * kPanel);
  layout.column_tiles = panels_for(g.c, layout.tile_columns);
  const std::int64_t images = op.factor() == core::Factor::kNone ? 1 : g.n, pixels = g.rows() / images;
  layout.image_steps = Divisor(panels_for(pixels));
  layout.steps = static_cast<int>(images * panels_for(pixels));
  layout.parts = std::max(std::min(hardware.multiprocessors / (layout.row_tiles * layout.column_tiles),
                                   layout.steps / kFewestSteps),
                          1);

  const auto run = [=](const Launch& launch) {
    const Launch own = launch.of(members.back());
    TiledProducts products = layout;
    products.prologue = launch.of(members.front());
    void* const x = products.prologue.args[Port::kX];
    products.dy = map_images(layout.gram ? x : own.args[Port::kDy], images, pixels, layout.k, kPanel);
    products.x = map_images(x, images, pixels, layout.c, kPanel);
    products.factors = own.args[Port::kFactor];
    products.partial = static_cast<float*>(launch.workspace);
    launch_tiled_products(products);
    add_partial_products(own, layout.parts, true);
  };
  return {kernel_candidate("tiled products kernel", whole, hardware,
                           sizeof(float) * layout.parts * g.k * (g.c + 1), run)};
}

}  // namespace twinfuse::native
