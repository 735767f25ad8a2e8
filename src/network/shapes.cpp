#include "network/shapes.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"

namespace twinfuse::core {
namespace {

// cuDNN's legacy descriptors and our kernels index with 32 bits.
constexpr std::int64_t kMaxElements = (std::int64_t{1} << 31) - 1;

void require_size(const Shape& shape, const std::string& path) {
  double elements = 1;  // An empty batch has the limits of one image.
  for (const std::int64_t extent : shape) elements *= static_cast<double>(std::max<std::int64_t>(extent, 1));
  require(elements <= kMaxElements, subject(path), " has a tensor of shape ", shape_text(shape),
          ", over the limit of 2^31 - 1 elements. Use a smaller batch.");
}

}  // namespace

std::string subject(const std::string& path) { return path.empty() ? "The layer" : "The layer " + path; }

Geometry place(const Geometry& window, const Shape& input, const std::string& path) {
  Geometry g = window;
  g.n = input[0];
  g.h = input[1];
  g.w = input[2];
  g.c = input[3];
  const std::int64_t height = std::int64_t{g.dilation_h} * (g.r - 1) + 1;
  const std::int64_t width = std::int64_t{g.dilation_w} * (g.s - 1) + 1;
  require(g.h + g.pad_top + g.pad_bottom >= height && g.w + g.pad_left + g.pad_right >= width, subject(path),
          " has a ", height, "x", width, " window, which does not fit its ", g.h, "x", g.w,
          " input. Use more padding or a larger image.");
  require_size(g.output().input_shape(), path);
  return g;
}

Shape input_shape(const Network& network, const InputShape& input) {
  require(is_floating(input.dtype), "Layers compute in f16, bf16 or f32, not in ", to_string(input.dtype),
          ".");
  require(input.n >= 0 && input.h > 0 && input.w > 0, "The input has n=", input.n, " h=", input.h,
          " w=", input.w, "; h and w must be at least 1, and n at least 0.");
  require(!network.blocks().empty(), "The sequence is empty; add a layer to it.");
  require_whole(network);
  require(network.in_channels() > 0, "A pooling layer that comes first needs its `channels` option set.");
  require_size({std::max<std::int64_t>(input.n, 1), input.h, input.w, network.in_channels()}, "");
  return {input.n, input.h, input.w, network.in_channels()};
}

std::vector<Shape> shapes(const Network& network, const Shape& input, bool synchronized) {
  std::vector<Shape> all{input};
  for (const Block& block : network.blocks()) {
    require(block.in_channels == 0 || block.in_channels == all.back()[3], subject(block.path), " takes ",
            block.in_channels, " channels, but its input has ", all.back()[3], ".");
    for (NodeId id = block.first; id < block.end; ++id) {
      const Node& node = network.nodes()[id];
      std::vector<Shape> inputs;
      inputs.reserve(node.inputs.size());
      for (const NodeId each : node.inputs) inputs.push_back(all[each]);
      const ShapeQuery query{inputs, node.like != kNoNode ? &all[node.like] : nullptr, network.label(id),
                             block.kind != LayerKind::kNetwork, synchronized};
      all.push_back(std::visit([&](const auto& each) { return each.shape(query); }, node.primitive));
      require_size(all.back(), query.path);
    }
  }
  return all;
}

Shape output_shape(const Network& network, const Shape& input, bool synchronized) {
  return shapes(network, input, synchronized)[network.outputs().front().node];
}

}  // namespace twinfuse::core
