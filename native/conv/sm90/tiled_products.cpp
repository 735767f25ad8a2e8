#include "native/conv/sm90/tiled_products.hpp"

#include <algorithm>

#include "base/numeric.hpp"

namespace twinfuse::native {

core::Offer offer_tiled_products(const core::Op& op, int multiprocessors) {
  const core::Geometry& g = op.shape;
  if (!core::is_16_bit(op.dtype) || op.prologue.affine || !g.is_pointwise() || g.c % kVector != 0 ||
      g.k % kVector != 0)
    return {};
  // A part that is any shorter writes more than it reads.
  constexpr int kFewestSteps = 4;
  TiledProducts layout{.k = static_cast<int>(g.k),
                       .c = static_cast<int>(g.c),
                       .tile_columns = g.c > kPanel ? 2 * kPanel : kPanel};
  layout.row_tiles = panels_for(g.k, 2 * kPanel);
  layout.column_tiles = panels_for(g.c, layout.tile_columns);
  const std::int64_t images = op.factor() == core::Factor::kNone ? 1 : g.n, pixels = g.rows() / images;
  layout.image_steps = Divisor(panels_for(pixels));
  layout.steps = static_cast<int>(images * panels_for(pixels));
  layout.parts = std::max(
      std::min(multiprocessors / (layout.row_tiles * layout.column_tiles), layout.steps / kFewestSteps), 1);

  const auto run = [=](const core::Args& args, void* workspace, Stream stream) {
    TiledProducts products = layout;
    products.dy =
        map_images(args[op.gram ? core::Port::kX : core::Port::kDy], images, pixels, layout.k, kPanel);
    products.x = map_images(args[core::Port::kX], images, pixels, layout.c, kPanel);
    products.factors = args[core::Port::kFactor];
    products.partial = static_cast<float*>(workspace);
    launch_tiled_products(products, op.dtype, stream);
    add_partial_products({op, args, workspace, stream, multiprocessors}, layout.parts, true);
  };
  return {
      {core::ready_candidate("tiled products kernel", sizeof(float) * layout.parts * g.k * (g.c + 1), run)}};
}

}  // namespace twinfuse::native
