#include "network/layer_spec.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"

namespace twinfuse::core {
namespace {

// cuDNN's legacy descriptors and our kernels index with 32 bits.
constexpr std::int64_t kMaxElements = (std::int64_t{1} << 31) - 1;

std::string subject(const std::string& path) { return path.empty() ? "The layer" : "The layer " + path; }

void require_size(const Shape& shape, const std::string& path) {
  require(element_count(shape) <= kMaxElements, subject(path), " has a tensor of shape ", shape_text(shape),
          ", over the limit of 2^31 - 1 elements. Use a smaller batch.");
}

void flatten_into(const LayerSpec& spec, const std::string& path, std::vector<PlacedLayer>& out) {
  if (spec.kind != LayerKind::kSequential) out.push_back({&spec, path});
  for (const LayerSpec& member : spec.members) flatten_into(member, join_path(path, member.name), out);
}

void add_parameters(const Unit& unit, const std::string& path, std::vector<ParameterInfo>& out) {
  const Geometry& g = unit.conv;
  if (unit.has_conv()) {
    out.push_back({join_path(path, unit.conv_name + ".weight"),
                   ParameterKind::kConvWeight,
                   {g.k, g.c / g.groups, g.r, g.s},
                   g.c / g.groups * g.r * g.s});
    if (unit.conv_bias)
      out.push_back(
          {join_path(path, unit.conv_name + ".bias"), ParameterKind::kBias, {g.k}, out.back().fan_in});
  }
  const std::string bn = join_path(path, unit.bn_name);
  out.push_back({join_path(bn, "weight"), ParameterKind::kBnWeight, {g.k}});
  out.push_back({join_path(bn, "bias"), ParameterKind::kBnBias, {g.k}});
  out.push_back({join_path(bn, "running_mean"), ParameterKind::kRunningMean, {g.k}});
  out.push_back({join_path(bn, "running_var"), ParameterKind::kRunningVar, {g.k}});
}

// Those that belong to no unit.
void add_own_parameters(const LayerSpec& layer, const std::string& path, std::vector<ParameterInfo>& out) {
  const Geometry& g = layer.window;
  const std::string weight = join_path(join_path(path, layer.conv_name), "weight");
  const std::string bias = join_path(join_path(path, layer.conv_name), "bias");
  const std::int64_t fan_in = layer.kind == LayerKind::kBias ? 0 : g.c / g.groups * g.r * g.s;
  if (layer.kind == LayerKind::kLinear)
    out.push_back({weight, ParameterKind::kLinearWeight, {g.k, g.c}, fan_in});
  if (layer.kind == LayerKind::kConvBias)
    out.push_back({weight, ParameterKind::kConvWeight, {g.k, g.c / g.groups, g.r, g.s}, fan_in});
  if (layer.bias) out.push_back({bias, ParameterKind::kBias, {g.k}, fan_in});
  if (layer.kind != LayerKind::kLayerNorm) return;
  out.push_back({weight, ParameterKind::kBnWeight, {layer.in_channels}});
  out.push_back({bias, ParameterKind::kBnBias, {layer.in_channels}});
}

Shape unit_output(const Unit& unit, const Shape& input, const std::string& path, bool synchronized) {
  const Geometry out = place(unit.conv, input, join_path(path, unit.conv_name)).output();
  require(
      unit.bn.mode != Mode::kTrain || out.rows() != 1 || synchronized, subject(join_path(path, unit.bn_name)),
      " would train on one value per channel, which has no variance. Use a larger batch, or frozen mode.");
  return out.input_shape();
}

Shape leaf_output(const LayerSpec& spec, const Shape& input, const std::string& path, bool synchronized) {
  require(spec.in_channels == 0 || spec.in_channels == input[3], subject(path), " takes ", spec.in_channels,
          " channels, but its input has ", input[3], ".");
  if (spec.kind == LayerKind::kAvgPool) return {input[0], 1, 1, input[3]};
  if (spec.units.empty()) {
    Geometry window = spec.window;
    if (spec.kind != LayerKind::kLinear && spec.kind != LayerKind::kConvBias) window.k = input[3];
    return place(window, input, path).output().input_shape();
  }
  Shape shape = input;
  for (const Unit& unit : spec.units) shape = unit_output(unit, shape, path, synchronized);
  const Shape shortcut = spec.projection ? unit_output(*spec.projection, input, path, synchronized)
                                         : (spec.identity ? input : shape);
  require(shape == shortcut, subject(path), " has convolutions that give ", shape_text(shape),
          ", but a shortcut that gives ", shape_text(shortcut),
          ". The padding of each axis must add up to dilation * (kernel - 1).");
  return shape;
}

}  // namespace

std::vector<PlacedLayer> flatten(const LayerSpec& spec) {
  std::vector<PlacedLayer> out;
  flatten_into(spec, "", out);
  return out;
}

std::vector<ParameterInfo> parameters(const LayerSpec& spec) {
  std::vector<ParameterInfo> out;
  for (const auto& [layer, path] : flatten(spec)) {
    for (const Unit& unit : layer->units) add_parameters(unit, path, out);
    if (layer->projection) add_parameters(*layer->projection, path, out);
    add_own_parameters(*layer, path, out);
  }
  return out;
}

bool has_backward(const LayerSpec& spec) {
  const auto trains = [](const Unit& unit) { return unit.bn.mode != Mode::kEval; };
  return spec.norm.mode != Mode::kEval && std::ranges::all_of(spec.units, trains) &&
         (!spec.projection || trains(*spec.projection)) && std::ranges::all_of(spec.members, has_backward);
}

LayerSpec folded(const LayerSpec& spec) {
  require(spec.kind == LayerKind::kConvBn,
          "Only a ConvBn can be folded. Blocks and sequences fuse their own frozen batch norms.");
  const Unit& unit = spec.units.front();
  return {.kind = LayerKind::kConvBias,
          .in_channels = spec.in_channels,
          .residual = spec.residual,
          .relu = spec.relu,
          .window = unit.conv,
          .bias = true,
          .conv_name = unit.conv_name};
}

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

Shape input_shape(const LayerSpec& spec, const InputShape& input) {
  require(is_floating(input.dtype), "Layers compute in f16, bf16 or f32, not in ", to_string(input.dtype),
          ".");
  require(input.n >= 0 && input.h > 0 && input.w > 0, "The input has n=", input.n, " h=", input.h,
          " w=", input.w, "; h and w must be at least 1, and n at least 0.");
  require(!flatten(spec).empty(), "The sequence is empty; add a layer to it.");
  require(spec.in_channels > 0, "A pooling layer that comes first needs its `channels` option set.");
  require_size({std::max<std::int64_t>(input.n, 1), input.h, input.w, spec.in_channels}, "");
  return {input.n, input.h, input.w, spec.in_channels};
}

Shape output_shape(const LayerSpec& spec, const Shape& input, const std::string& path, bool synchronized) {
  Shape shape = input;
  for (const PlacedLayer& layer : flatten(spec)) {
    shape = leaf_output(*layer.spec, shape, join_path(path, layer.path), synchronized);
  }
  return shape;
}

}  // namespace twinfuse::core
