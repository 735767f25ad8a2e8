#include <array>

#include "c/handles.hpp"

namespace twinfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Pixel = std::array<float, 2>;

twinfuse_tensor pixel_view(Pixel& values) { return {values.data(), TWINFUSE_F32, 4, {1, 1, 1, 2}}; }

std::shared_ptr<twinfuse_network> make_network(twinfuse_value& x) {
  return own(twinfuse_network_destroy, [&](auto** made) { return twinfuse_network_create(2, made, &x); });
}

// Runs a layer without parameters, forward and backward.
void run_both_ways(const twinfuse_plan* plan, twinfuse_call call) {
  alignas(256) std::array<std::byte, 4096> saved{}, workspace{};
  call.saved = saved.data();
  call.workspace = workspace.data();
  call.saved_bytes = call.workspace_bytes = saved.size();
  must(twinfuse_forward(plan, &call));
  must(twinfuse_backward(plan, &call));
}

TEST(CNetwork, RunsWithSeveralInputsAndOutputs) {
  std::array<twinfuse_value, 2> both{};
  const auto network = make_network(both[0]);
  twinfuse_value product;
  must(twinfuse_network_add(network.get(), "input name=Gate", nullptr, 0, &both[1]));
  must(twinfuse_network_add(network.get(), "multiply", both.data(), 2, &product));
  must(twinfuse_network_add(network.get(), "activation act=leaky_relu slope=0.5", nullptr, 0, nullptr));
  must(twinfuse_network_add(network.get(), "output", nullptr, 0, nullptr));
  must(twinfuse_network_add(network.get(), "output name=product", &product, 1, nullptr));
  EXPECT_EQ(product.channels, 2);
  const auto layer =
      own(twinfuse_layer_destroy, [&](auto** made) { return twinfuse_network_layer(network.get(), made); });
  const auto plan = make_plan(cpu_context().get(), layer.get(), TWINFUSE_PLAN_OPTIONS_INIT);

  twinfuse_plan_info info = TWINFUSE_PLAN_INFO_INIT;
  twinfuse_tensor_info tensor = TWINFUSE_TENSOR_INFO_INIT;
  must(twinfuse_plan_get_info(plan.get(), &info));
  EXPECT_EQ(info.more_input_count, 1);
  EXPECT_EQ(info.more_output_count, 1);
  must(twinfuse_plan_get_more_input(plan.get(), 0, &tensor));
  EXPECT_STREQ(tensor.name, "Gate");
  EXPECT_THAT(tensor.tensor.shape, ElementsAre(1, 1, 1, 2));
  EXPECT_THAT(refusal(twinfuse_plan_get_more_output(plan.get(), 1, &tensor)), HasSubstr("the plan has 1"));

  struct alignas(16) Slot {
    Pixel values;
    twinfuse_tensor view = pixel_view(values);
  } x{{2, -4}}, gate{{3, 5}}, y{}, second{}, dy{{1, 1}}, dsecond{{10, 20}}, dx{}, dgate{};
  run_both_ways(plan.get(), {.size = sizeof(twinfuse_call),
                             .x = &x.view,
                             .y = &y.view,
                             .dy = &dy.view,
                             .dx = &dx.view,
                             .more_input_count = 1,
                             .more_inputs = &gate.view,
                             .more_input_gradients = &dgate.view,
                             .more_output_count = 1,
                             .more_outputs = &second.view,
                             .more_output_gradients = &dsecond.view});
  EXPECT_THAT(y.values, ElementsAre(6, -10));
  EXPECT_THAT(second.values, ElementsAre(6, -20));
  EXPECT_THAT(dx.values, ElementsAre(33, 102.5));
  EXPECT_THAT(dgate.values, ElementsAre(22, -82));
}

TEST(CNetwork, RefusesBadNodesAndStaysUsable) {
  twinfuse_value x, foreign;
  const auto network = make_network(x), other = make_network(foreign);
  const auto add = [&](const char* node, const twinfuse_value* input = nullptr) {
    return twinfuse_network_add(network.get(), node, input, input != nullptr ? 1 : 0, nullptr);
  };
  twinfuse_layer* layer = nullptr;
  EXPECT_THAT(refusal(twinfuse_network_layer(network.get(), &layer)), HasSubstr("empty"));
  EXPECT_THAT(refusal(add("bias name=a", &foreign)), HasSubstr("another network"));
  EXPECT_THAT(refusal(add("softmax")), HasSubstr("'softmax' is unknown"));
  EXPECT_THAT(refusal(add("add")), HasSubstr("reads 2 values"));
  EXPECT_THAT(refusal(add("")), HasSubstr("one kind"));
  EXPECT_THAT(refusal(add(nullptr)), HasSubstr("node is null"));
  EXPECT_EQ(add("bias name=a", &x), TWINFUSE_OK);
}

TEST(CNetwork, LayersTakeAnActivationByName) {
  twinfuse_layer_options options = TWINFUSE_LAYER_OPTIONS_INIT(TWINFUSE_BIAS);
  const double slope = 0.25;
  options.in_channels = 2;
  options.activation = "leaky_relu";
  options.slope = &slope;
  const auto plan = make_plan(cpu_context().get(), make_layer(options).get(), TWINFUSE_PLAN_OPTIONS_INIT);
  EXPECT_THAT(
      text_of([&](char** text) { return twinfuse_plan_report(plan.get(), TWINFUSE_PLAIN_TEXT, text); }),
      HasSubstr("act=leaky_relu slope=0.25"));
  twinfuse_layer* layer = nullptr;
  options.activation = "silu";
  EXPECT_THAT(refusal(twinfuse_layer_create(&options, &layer)), HasSubstr("slope is for leaky_relu"));
  options.relu = 1;
  EXPECT_THAT(refusal(twinfuse_layer_create(&options, &layer)), HasSubstr("both set"));
}

}  // namespace
}  // namespace twinfuse::test
