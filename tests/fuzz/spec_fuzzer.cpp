// The input is spec text.
#include <algorithm>

#include "base/text.hpp"
#include "harness.hpp"
#include "network/layer_spec.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

// What a spec means, found without to_string.
std::string meaning(const Spec& spec) {
  const core::LayerSpec& layer = spec.layer.spec();
  const Shape input = core::input_shape(layer, spec.input), output = core::output_shape(layer, input);
  expect(element_count(input) < std::int64_t{1} << 31 && element_count(output) < std::int64_t{1} << 31,
         "tensors are within the limit");
  std::string out =
      core::text(core::shape_text(input), core::shape_text(output), to_string(spec.input.dtype), spec.tf32);
  const auto add_window = [&](const core::Geometry& g) {
    out += core::shape_text({g.r, g.s, g.stride_h, g.stride_w, g.pad_top, g.pad_bottom, g.pad_left,
                             g.pad_right, g.dilation_h, g.dilation_w, g.groups});
  };
  const auto add_norm = [&](const BnOptions& bn) {
    out += core::text(std::hexfloat, static_cast<int>(bn.mode), bn.eps, bn.momentum);
  };
  const auto add_unit = [&](const core::Unit& unit) {
    add_window(unit.conv);
    add_norm(unit.bn);
  };
  for (const core::PlacedLayer& placed : core::flatten(layer)) {
    const core::LayerSpec& each = *placed.spec;
    out += core::text(std::hexfloat, static_cast<int>(each.kind), each.relu, each.residual, each.alpha1,
                      each.alpha2);
    add_window(each.window);
    add_norm(each.norm);
    std::ranges::for_each(each.units, add_unit);
    if (each.projection) add_unit(*each.projection);
  }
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
