// The input is spec text.
#include <algorithm>

#include "base/text.hpp"
#include "harness.hpp"
#include "network/shapes.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

// What a spec means, found without to_string.
std::string meaning(const Spec& spec) {
  const core::Network& layer = spec.layer.network();
  const Shape input = core::input_shape(layer, spec.input), output = core::output_shape(layer, input);
  expect(element_count(input) < std::int64_t{1} << 31 && element_count(output) < std::int64_t{1} << 31,
         "tensors are within the limit");
  std::string out =
      core::text(core::shape_text(input), core::shape_text(output), to_string(spec.input.dtype), spec.tf32);
  const auto add_window = [&](const core::Geometry& g) {
    out += core::shape_text({g.r, g.s, g.stride_h, g.stride_w, g.pad_top, g.pad_bottom, g.pad_left,
                             g.pad_right, g.dilation_h, g.dilation_w, g.groups});
  };
  for (core::NodeId id = 0; id <= layer.last(); ++id) {
    const core::Node& node = layer.nodes()[id];
    out += core::text(node.primitive.index(), core::shape_text({node.inputs.begin(), node.inputs.end()}));
    if (const auto* conv = layer.as<core::Conv>(id)) {
      add_window(conv->window);
      out += core::text(std::hexfloat, conv->alpha);
    }
    if (const auto* pool = layer.as<core::PoolMax>(id)) add_window(pool->window);
    if (const auto* add = layer.as<core::Add>(id)) out += core::text(std::hexfloat, add->alpha);
    if (const auto* each = layer.as<core::Activate>(id))
      out += core::text(std::hexfloat, core::name(each->stage.function), each->stage.leak);
    if (const BnOptions* bn = node.norm_options())
      out += core::text(std::hexfloat, static_cast<int>(bn->mode), bn->eps, bn->momentum);
  }
  for (const Shape& shape : core::shapes(layer, input)) out += core::shape_text(shape);
  for (const core::Output& each : layer.outputs()) out += core::text(each.node, ",");
  for (const ParameterInfo& each : spec.layer.parameters()) out += each.name + core::shape_text(each.shape);
  return out;
}

}  // namespace

void fuzz(const std::string& input) {
  const std::optional<Spec> spec = read_or_refusal([&] { return parse_spec(input); });
  if (!spec) return;
  const std::string printed = to_string(*spec);
  const Spec again = parse_spec(printed);
  expect(meaning(again) == meaning(*spec), "a printed spec means the same", printed);
  expect(to_string(again) == printed, "a printed spec prints the same", printed);
}

}  // namespace twinfuse::test
