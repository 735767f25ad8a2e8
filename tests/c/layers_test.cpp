#include <nlohmann/json.hpp>

#include "c/handles.hpp"
#include "twinfuse/twinfuse.hpp"

namespace twinfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Options = twinfuse_layer_options;
using Change = std::function<void(Options&)>;

constexpr InputShape kInput{2, 9, 10};

Options options_of(int kind, const Change& change = {}) {
  Options options = TWINFUSE_LAYER_OPTIONS_INIT(kind);
  options.in_channels = 4;
  if (change) change(options);
  return options;
}

// Its spec, and the names of its parameters.
std::vector<std::string> described(const twinfuse_layer* layer) {
  twinfuse_plan_options options = TWINFUSE_PLAN_OPTIONS_INIT;
  options.n = kInput.n;
  options.h = kInput.h;
  options.w = kInput.w;
  const auto plan = make_plan(cpu_context().get(), layer, options);
  const std::string report =
      text_of([&](char** text) { return twinfuse_plan_report(plan.get(), TWINFUSE_JSON, text); });
  std::vector<std::string> result{nlohmann::json::parse(report).at("spec").get<std::string>()};
  for (std::size_t i = 0; i < twinfuse_layer_parameter_count(layer); ++i) {
    twinfuse_parameter_info info = TWINFUSE_PARAMETER_INFO_INIT;
    must(twinfuse_layer_get_parameter(layer, i, &info));
    result.emplace_back(info.name);
  }
  return result;
}

std::vector<std::string> described(const Layer& layer) {
  std::vector<std::string> result{
      Context({.backend = BackendChoice::kReference}).plan(layer, kInput).report().spec};
  for (const ParameterInfo& info : layer.parameters()) result.push_back(info.name);
  return result;
}

void expect_same(const Options& options, const Layer& layer) {
  EXPECT_EQ(described(make_layer(options).get()), described(layer));
}

void six_out(Options& options) { options.out_channels = 6; }

void general_window(Options& options) {
  options.out_channels = 6;
  options.groups = 2;
  std::ranges::copy(std::array{3, 2}, options.kernel);
  std::ranges::copy(std::array{2, 1}, options.stride);
  std::ranges::copy(std::array{1, 2}, options.dilation);
  std::ranges::copy(std::array{1, 0, 2, 3}, options.padding);
}

TEST(CLayers, HaveTheDefaultsOfTheirClasses) {
  expect_same(options_of(TWINFUSE_CONV_BN, six_out), ConvBn({.in_channels = 4, .out_channels = 6}));
  expect_same(options_of(TWINFUSE_BASIC_BLOCK), BasicBlock({.in_channels = 4}));
  expect_same(options_of(TWINFUSE_BOTTLENECK, [](Options& o) { o.width = 2; }),
              Bottleneck({.in_channels = 4, .width = 2}));
  expect_same(options_of(TWINFUSE_BATCH_NORM), BatchNorm({.channels = 4}));
  expect_same(options_of(TWINFUSE_CONV_BIAS, six_out), ConvBias({.in_channels = 4, .out_channels = 6}));
  expect_same(options_of(TWINFUSE_BIAS), Bias({.channels = 4}));
  expect_same(options_of(TWINFUSE_LAYER_NORM), LayerNorm({.channels = 4}));
  expect_same(options_of(TWINFUSE_MAX_POOL), MaxPool({.channels = 4}));
  expect_same(options_of(TWINFUSE_GLOBAL_AVG_POOL), GlobalAvgPool({.channels = 4}));
  expect_same(options_of(TWINFUSE_LINEAR, six_out), Linear({.in_features = 4, .out_features = 6}));
}

TEST(CLayers, TakeEveryOption) {
  Options conv_bn = options_of(TWINFUSE_CONV_BN, general_window);
  conv_bn.bias = conv_bn.relu = 1;
  conv_bn.residual = 1;
  conv_bn.mode = TWINFUSE_FROZEN;
  conv_bn.eps = 0.01;
  conv_bn.momentum = 0.25;
  conv_bn.conv_name = "first";
  conv_bn.bn_name = "second";
  expect_same(conv_bn, ConvBn({4,
                               6,
                               {3, 2},
                               {2, 1},
                               {1, 0, 2, 3},
                               {1, 2},
                               2,
                               true,
                               Activation::kRelu,
                               true,
                               {Mode::kFrozen, 0.01, 0.25},
                               "first",
                               "second"}));

  Options conv_bias = options_of(TWINFUSE_CONV_BIAS, general_window);
  conv_bias.residual = 1;
  conv_bias.alpha1 = 2;
  conv_bias.alpha2 = 3;
  expect_same(conv_bias,
              ConvBias({4, 6, {3, 2}, {2, 1}, {1, 0, 2, 3}, {1, 2}, 2, Activation::kNone, true, 2, 3}));

  Options layer_norm = options_of(TWINFUSE_LAYER_NORM);
  layer_norm.eps = 0.5;
  layer_norm.mode = TWINFUSE_EVAL;
  expect_same(layer_norm, LayerNorm({4, 0.5, Mode::kEval}));

  Options max_pool = options_of(TWINFUSE_MAX_POOL);
  max_pool.stride[0] = max_pool.stride[1] = 1;
  expect_same(max_pool, MaxPool({.channels = 4, .stride = 1}));

  Options linear = options_of(TWINFUSE_LINEAR, six_out);
  linear.bias = 0;
  expect_same(linear, Linear({4, 6, false}));
}

TEST(CLayers, RefuseWhatTheirKindDoesNotTake) {
  const auto refused = [](int kind, const Change& change) {
    const Options options = options_of(kind, change);
    twinfuse_layer* layer = nullptr;
    return refusal(twinfuse_layer_create(&options, &layer));
  };
  EXPECT_THAT(refused(TWINFUSE_BASIC_BLOCK, [](Options& o) { o.width = 2; }), HasSubstr("option width"));
  EXPECT_THAT(refused(TWINFUSE_MAX_POOL, [](Options& o) { o.dilation[1] = 2; }),
              HasSubstr("option dilation"));
  EXPECT_THAT(refused(TWINFUSE_LAYER_NORM, [](Options& o) { o.momentum = 0; }), HasSubstr("option momentum"));
  EXPECT_THAT(refused(TWINFUSE_BATCH_NORM, [](Options& o) { o.mode = 3; }), HasSubstr("3 is not a mode"));
  EXPECT_THAT(refused(TWINFUSE_BASIC_BLOCK, [](Options& o) { o.kernel[0] = 3; }), HasSubstr("kernel"));
  EXPECT_THAT(refused(TWINFUSE_BIAS, [](Options& o) { o.relu = TWINFUSE_DEFAULT; }), HasSubstr("0 or 1"));
  EXPECT_THAT(refused(0, {}), HasSubstr("0 is not a kind"));
}

TEST(CLayers, JoinAndChangeModeAsSequentialDoes) {
  const auto block = make_layer(options_of(TWINFUSE_BASIC_BLOCK));
  const std::array<const twinfuse_layer*, 2> members{block.get(), block.get()};
  const std::array<const char*, 2> names{"layer1", nullptr};
  const auto both = own(twinfuse_layer_destroy, [&](auto** made) {
    return twinfuse_layer_sequence(members.data(), names.data(), members.size(), made);
  });
  const auto frozen = own(twinfuse_layer_destroy, [&](auto** made) {
    return twinfuse_layer_with_mode(both.get(), TWINFUSE_FROZEN, "layer1", made);
  });
  const BasicBlock same({.in_channels = 4});
  EXPECT_EQ(described(frozen.get()),
            described(Sequential().add("layer1", same).add(same).with_mode(Mode::kFrozen, "layer1")));
}

TEST(CLayers, ComeFromSpecText) {
  twinfuse_plan_options options = TWINFUSE_PLAN_OPTIONS_INIT;
  options.single_backward = 1;
  const auto layer = own(twinfuse_layer_destroy, [&](auto** made) {
    return twinfuse_layer_parse("basic n=3 c=4 h=5 w=6 dtype=bf16", made, &options);
  });
  EXPECT_EQ(described(layer.get()), described(BasicBlock({.in_channels = 4})));
  EXPECT_THAT(
      (std::array<std::int64_t, 5>{options.n, options.h, options.w, options.dtype, options.single_backward}),
      ElementsAre(3, 5, 6, TWINFUSE_BF16, 1));
}

TEST(CLayers, GiveTheirInitialValues) {
  const auto layer = make_layer(options_of(TWINFUSE_BASIC_BLOCK));
  const std::vector<float> wanted = BasicBlock({.in_channels = 4}).parameters()[0].initial_values(7);
  std::vector<float> values(wanted.size());
  must(twinfuse_layer_initial_values(layer.get(), 0, 7, values.data(), values.size()));
  EXPECT_EQ(values, wanted);
  EXPECT_THAT(refusal(twinfuse_layer_initial_values(layer.get(), 0, 7, values.data(), 3)),
              HasSubstr("144 elements, not 3"));
  EXPECT_THAT(refusal(twinfuse_layer_initial_values(layer.get(), 10, 7, values.data(), 3)),
              HasSubstr("no parameter 10"));
}

}  // namespace
}  // namespace twinfuse::test
