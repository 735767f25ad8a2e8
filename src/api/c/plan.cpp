// The C functions for plans and their calls.
#include "api/c/boundary.hpp"

using namespace twinfuse;
using namespace twinfuse::c;

namespace {

void describe_tensor(DType dtype, const std::vector<TensorInfo>& all, std::size_t index,
                     twinfuse_tensor_info* info) {
  core::require(index < all.size(), "There is no such tensor ", index, "; the plan has ", all.size(), ".");
  const TensorInfo& one = all[index];
  write_struct(info,
               {.name = one.name.c_str(),
                .tensor = tensor_of({nullptr, dtype, one.shape}),
                .has_gradient = one.has_gradient ? 1 : 0},
               "info");
}

// None for a null array.
std::vector<TensorView> optional_views(const twinfuse_tensor* tensors, std::size_t count) {
  return views_of(tensors, tensors == nullptr ? 0 : count, "");
}

}  // namespace

twinfuse_status twinfuse_plan_options_init(twinfuse_plan_options* options, size_t size) {
  return initialize(options, size, TWINFUSE_PLAN_OPTIONS_INIT);
}

twinfuse_status twinfuse_plan_create(const twinfuse_context* context, const twinfuse_layer* layer,
                                     const twinfuse_plan_options* options, twinfuse_plan** plan) {
  return create(plan, "plan", [&] {
    const twinfuse_plan_options from = read_struct(options, TWINFUSE_PLAN_OPTIONS_INIT, "options");
    PlanOptions with{.input_gradient = from.input_gradient != 0,
                     .frozen_bn_gradients = from.frozen_bn_gradients != 0,
                     .single_backward = from.single_backward != 0,
                     .retune = from.retune != 0,
                     .overlap_weight_gradients = from.overlap_weight_gradients != 0};
    if (from.tf32 != TWINFUSE_DEFAULT) with.tf32 = from.tf32 != 0;
    if (from.all_reduce != nullptr) {
      with.all_reduce = [hook = from.all_reduce, user = from.user](double* values, size_t count,
                                                                   Stream stream) {
        const int32_t result = hook(user, values, count, stream);
        if (result != 0) core::fail(ErrorCode::kDevice, "The all_reduce hook returned ", result, ".");
      };
    }
    const InputShape input{from.n, from.h, from.w, dtype_of(from.dtype)};
    return new twinfuse_plan{
        given(context, "context").context.plan(given(layer, "layer").layer, input, with)};
  });
}

void twinfuse_plan_destroy(twinfuse_plan* plan) { delete plan; }

twinfuse_status twinfuse_plan_get_info(const twinfuse_plan* plan, twinfuse_plan_info* info) {
  return guarded([&] {
    const Plan& of = given(plan, "plan").plan;
    write_struct(info,
                 {.input = tensor_of({nullptr, of.dtype(), of.input_shape()}),
                  .output = tensor_of({nullptr, of.dtype(), of.output_shape()}),
                  .saved_bytes = of.saved_bytes(),
                  .workspace_bytes = of.workspace_bytes(),
                  .workspace_bytes_any_layout = of.workspace_bytes(Layouts::kAny),
                  .outdated = of.outdated() ? 1 : 0,
                  .more_input_count = of.more_inputs().size(),
                  .more_output_count = of.more_outputs().size(),
                  .single_backward_saving = of.single_backward_saving()},
                 "info");
  });
}

twinfuse_status twinfuse_plan_get_more_input(const twinfuse_plan* plan, size_t index,
                                             twinfuse_tensor_info* info) {
  return guarded([&] {
    const Plan& of = given(plan, "plan").plan;
    describe_tensor(of.dtype(), of.more_inputs(), index, info);
  });
}

twinfuse_status twinfuse_plan_get_more_output(const twinfuse_plan* plan, size_t index,
                                              twinfuse_tensor_info* info) {
  return guarded([&] {
    const Plan& of = given(plan, "plan").plan;
    describe_tensor(of.dtype(), of.more_outputs(), index, info);
  });
}

twinfuse_status twinfuse_plan_report(const twinfuse_plan* plan, int32_t format, char** text) {
  return create(text, "text", [&] { return new_report(given(plan, "plan").plan.report(), format); });
}

twinfuse_status twinfuse_forward(const twinfuse_plan* plan, const twinfuse_call* call) {
  return guarded([&] {
    const twinfuse_call from = read_struct(call, TWINFUSE_CALL_INIT, "call");
    const auto parameters = views_of(from.parameters, from.parameter_count, "parameters");
    const auto inputs = optional_views(from.more_inputs, from.more_input_count),
               outputs = optional_views(from.more_outputs, from.more_output_count);
    given(plan, "plan")
        .plan.forward({.x = view_of(from.x),
                       .z = view_of(from.z),
                       .y = view_of(from.y),
                       .parameters = parameters,
                       .saved = {from.saved, from.saved_bytes},
                       .workspace = {from.workspace, from.workspace_bytes},
                       .stream = from.stream,
                       .update_running_statistics = from.keep_running_statistics == 0,
                       .check = from.check != 0,
                       .more_inputs = inputs,
                       .more_outputs = outputs});
  });
}

twinfuse_status twinfuse_backward(const twinfuse_plan* plan, const twinfuse_call* call) {
  return guarded([&] {
    const twinfuse_call from = read_struct(call, TWINFUSE_CALL_INIT, "call");
    const auto parameters = views_of(from.parameters, from.parameter_count, "parameters");
    const auto gradients = optional_views(from.gradients, from.parameter_count);
    const auto inputs = optional_views(from.more_inputs, from.more_input_count),
               outputs = optional_views(from.more_outputs, from.more_output_count);
    const auto input_gradients = optional_views(from.more_input_gradients, from.more_input_count);
    const auto output_gradients = optional_views(from.more_output_gradients, from.more_output_count);
    BackwardArgs args{.x = view_of(from.x),
                      .y = view_of(from.y),
                      .dy = view_of(from.dy),
                      .dx = view_of(from.dx),
                      .dz = view_of(from.dz),
                      .parameters = parameters,
                      .gradients = gradients,
                      .saved = {from.saved, from.saved_bytes},
                      .workspace = {from.workspace, from.workspace_bytes},
                      .stream = from.stream,
                      .accumulate = from.accumulate != 0,
                      .check = from.check != 0,
                      .more_inputs = inputs,
                      .more_outputs = outputs,
                      .more_output_gradients = output_gradients,
                      .more_input_gradients = input_gradients,
                      .single_backward = from.single_backward != 0};
    if (from.on_gradient != nullptr)
      args.on_gradient = [&](std::size_t index) { from.on_gradient(from.user, index); };
    given(plan, "plan").plan.backward(args);
  });
}
