// The C functions for layers.
#include "api/c/boundary.hpp"
#include "api/c/layer_options.hpp"
#include "twinfuse/fold.hpp"
#include "twinfuse/spec.hpp"

using namespace twinfuse;
using namespace twinfuse::c;

namespace {

const ParameterInfo& parameter_of(const twinfuse_layer* layer, std::size_t index) {
  const std::vector<ParameterInfo>& all = given(layer, "layer").parameters;
  core::require(index < all.size(), "There is no parameter ", index, "; the layer has ", all.size(), ".");
  return all[index];
}

}  // namespace

twinfuse_status twinfuse_layer_options_init(twinfuse_layer_options* options, size_t size, int32_t kind) {
  return initialize(options, size, TWINFUSE_LAYER_OPTIONS_INIT(kind));
}

twinfuse_status twinfuse_layer_create(const twinfuse_layer_options* options, twinfuse_layer** layer) {
  return create(layer, "layer", [&] {
    return new twinfuse_layer{make_layer(read_struct(options, TWINFUSE_LAYER_OPTIONS_INIT(0), "options"))};
  });
}

twinfuse_status twinfuse_layer_sequence(const twinfuse_layer* const* members, const char* const* names,
                                        size_t count, twinfuse_layer** layer) {
  return create(layer, "layer", [&] {
    if (count > 0) given(members, "members");
    Sequential sequence;
    for (std::size_t i = 0; i < count; ++i) {
      core::require(members[i] != nullptr, "Member ", i, " is null.");
      if (names == nullptr || names[i] == nullptr) {
        sequence.add(members[i]->layer);
      } else {
        sequence.add(names[i], members[i]->layer);
      }
    }
    return new twinfuse_layer{sequence};
  });
}

twinfuse_status twinfuse_layer_with_mode(const twinfuse_layer* layer, int32_t mode, const char* path,
                                         twinfuse_layer** copy) {
  return create(copy, "copy", [&] {
    return new twinfuse_layer{
        given(layer, "layer").layer.with_mode(enumerator(mode, Mode::kEval, "mode"), text_or(path, ""))};
  });
}

twinfuse_status twinfuse_layer_parse(const char* spec, twinfuse_layer** layer,
                                     twinfuse_plan_options* options) {
  return create(layer, "layer", [&] {
    const Spec parsed = parse_spec(&given(spec, "spec"));
    if (options != nullptr) {
      twinfuse_plan_options all = read_struct(options, TWINFUSE_PLAN_OPTIONS_INIT, "options");
      all.n = parsed.input.n;
      all.h = parsed.input.h;
      all.w = parsed.input.w;
      all.dtype = static_cast<std::int32_t>(parsed.input.dtype);
      all.tf32 = parsed.tf32 ? TWINFUSE_DEFAULT : 0;
      write_struct(options, all, "options");
    }
    return new twinfuse_layer{parsed.layer};
  });
}

void twinfuse_layer_destroy(twinfuse_layer* layer) { delete layer; }

size_t twinfuse_layer_parameter_count(const twinfuse_layer* layer) {
  return layer == nullptr ? 0 : layer->parameters.size();
}

twinfuse_status twinfuse_layer_get_parameter(const twinfuse_layer* layer, size_t index,
                                             twinfuse_parameter_info* info) {
  return guarded([&] {
    const ParameterInfo& parameter = parameter_of(layer, index);
    write_struct(info,
                 {.name = parameter.name.c_str(),
                  .kind = static_cast<std::int32_t>(parameter.kind),
                  .trainable = parameter.trainable() ? 1 : 0,
                  .elements = element_count(parameter.shape),
                  .tensor = tensor_of(parameter.view(nullptr))},
                 "info");
  });
}

twinfuse_status twinfuse_layer_initial_values(const twinfuse_layer* layer, size_t index, uint64_t seed,
                                              float* values, size_t count) {
  return guarded([&] {
    const ParameterInfo& parameter = parameter_of(layer, index);
    const std::vector<float> initial = parameter.initial_values(seed);
    core::require(count == initial.size(), "The parameter ", parameter.name, " has ", initial.size(),
                  " elements, not ", count, ".");
    std::ranges::copy(initial, &given(values, "values"));
  });
}

twinfuse_status twinfuse_layer_fold(const twinfuse_context* context, const twinfuse_layer* layer,
                                    const twinfuse_tensor* parameters, size_t parameter_count,
                                    const twinfuse_tensor* weight, const twinfuse_tensor* bias, void* stream,
                                    twinfuse_layer** folded) {
  return create(folded, "folded", [&] {
    return new twinfuse_layer{fold(given(context, "context").context, given(layer, "layer").layer,
                                   views_of(parameters, parameter_count, "parameters"), view_of(weight),
                                   view_of(bias), stream)};
  });
}
