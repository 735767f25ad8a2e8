#include "native/conv/sm90/tiled_products.hpp"

#include <algorithm>

namespace twinfuse::native {

Kernels tiled_products_kernels(const core::Op& whole, const gpu::Hardware& hardware) {
  using core::Port;
  const Members members(whole);
  const core::Op op = members.first();
  const core::Geometry& g = op.shape;
  const bool applies = whole.attached.bn_apply != core::Made::kNo;
  const bool fits = op.kind == core::OpKind::kProducts
                        ? !applies
                        : op.kind == core::OpKind::kWeightGrad && whole.attached.tail == core::Made::kNo;
  if (!fits || !g.is_pointwise() || op.half_scale || whole.is_pair()) return {};
  // A part that is any shorter writes more than it reads.
  constexpr int kFewestSteps = 4;
  TiledProducts layout{.k = static_cast<int>(g.k),
                       .c = static_cast<int>(g.c),
                       .tile_columns = g.c > kPanel ? 2 * kPanel : kPanel,
                       .gram = op.gram};
  layout.row_tiles = panels_for(g.k, 2 * kPanel);
  layout.column_tiles = panels_for(g.c, layout.tile_columns);
  const std::int64_t images = op.factor() == core::Factor::kNone ? 1 : g.n, pixels = g.rows() / images;
  layout.pixels = static_cast<int>(pixels);
  layout.image_steps = Divisor(panels_for(pixels));
  layout.steps = static_cast<int>(images * panels_for(pixels));
  layout.parts = std::max(std::min(hardware.multiprocessors / (layout.row_tiles * layout.column_tiles),
                                   layout.steps / kFewestSteps),
                          1);
  layout.norm_x_at = std::min(panels_for(g.k), 2) * kPanelBytes;
  layout.x_at = (applies ? 2 : 1) * layout.norm_x_at;
  layout.stage_bytes = layout.x_at + layout.tile_columns * kPanelRowBytes;
  layout.stages = std::min(TiledProducts::kMemory / layout.stage_bytes, kMostStages);

  const auto run = [=](const Launch& launch) {
    const Launch own = members.first(launch);
    TiledProducts products = layout;
    products.launch = own;
    products.norm = members.bn_apply(launch);
    products.tail = members.tail(launch);
    const Pitched x(own, Port::kX, products.tail);
    products.dy = map_images(layout.gram ? x : Pitched(own, Port::kDy, products.norm), images, pixels,
                             layout.k, kPanel);
    if (applies) products.norm_x = map_images(products.norm.x, images, pixels, layout.k, kPanel);
    products.x = map_images(x, images, pixels, layout.c, kPanel);
    products.factors = own.args[Port::kFactor];
    products.partial = static_cast<float*>(launch.workspace);
    launch_tiled_products(products);
    add_partial_products(own, layout.parts, true);
  };
  return {{"tiled products kernel", sizeof(float) * layout.parts * g.k * (g.c + 1), run}};
}

}  // namespace twinfuse::native
