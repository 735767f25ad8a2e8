// What compiled programs rely on. A number here changes only when a struct gains members at its end.
#include "c/handles.hpp"
#include "twinfuse/twinfuse.hpp"

namespace twinfuse::test {
namespace {

using testing::HasSubstr;

#define EXPECT_ENDS_AT(type, last, bytes)                                           \
  EXPECT_EQ(offsetof(type, last) + sizeof(decltype(type::last)), (bytes)) << #type; \
  EXPECT_EQ(sizeof(type), (bytes)) << #type

TEST(CStructs, KeepTheirLayoutAndEndWithoutPadding) {
  EXPECT_EQ(sizeof(twinfuse_tensor), 88);
  EXPECT_ENDS_AT(twinfuse_context_options, fault, 104);
  EXPECT_ENDS_AT(twinfuse_context_info, range_warnings, 64);
  EXPECT_ENDS_AT(twinfuse_layer_options, slope, 168);
  EXPECT_ENDS_AT(twinfuse_parameter_info, tensor, 120);
  EXPECT_ENDS_AT(twinfuse_plan_options, user, 80);
  EXPECT_ENDS_AT(twinfuse_plan_info, single_backward_saving, 240);
  EXPECT_ENDS_AT(twinfuse_tensor_info, has_gradient, 112);
  EXPECT_EQ(sizeof(twinfuse_value), 24);
  EXPECT_ENDS_AT(twinfuse_call, single_backward, 208);
}

template <class Enum>
void expect_same(const std::vector<std::pair<int, Enum>>& pairs) {
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    EXPECT_EQ(pairs[i].first, i);
    EXPECT_EQ(static_cast<int>(pairs[i].second), i);
  }
}

TEST(CEnums, HaveTheValuesOfTheirCppTwins) {
  using enum ParameterKind;
  expect_same<DType>({{TWINFUSE_F16, DType::kF16},
                      {TWINFUSE_BF16, DType::kBF16},
                      {TWINFUSE_F32, DType::kF32},
                      {TWINFUSE_F64, DType::kF64}});
  expect_same<BackendChoice>({{TWINFUSE_BACKEND_AUTO, BackendChoice::kAuto},
                              {TWINFUSE_BACKEND_LEGACY, BackendChoice::kLegacy},
                              {TWINFUSE_BACKEND_GRAPH, BackendChoice::kGraph},
                              {TWINFUSE_BACKEND_REFERENCE, BackendChoice::kReference}});
  expect_same<OnMismatch>({{TWINFUSE_MISMATCH_FAILS, OnMismatch::kThrow},
                           {TWINFUSE_MISMATCH_LOGS, OnMismatch::kLog},
                           {TWINFUSE_MISMATCH_BANS, OnMismatch::kBan}});
  expect_same<LogLevel>({{TWINFUSE_LOG_INFO, LogLevel::kInfo}, {TWINFUSE_LOG_WARNING, LogLevel::kWarning}});
  expect_same<PlantedFault::Kind>({{TWINFUSE_FAULT_NONE, PlantedFault::Kind::kNone},
                                   {TWINFUSE_FAULT_BORDER_ROW, PlantedFault::Kind::kBorderRow},
                                   {TWINFUSE_FAULT_BIASED_VARIANCE, PlantedFault::Kind::kBiasedVariance}});
  expect_same<Mode>(
      {{TWINFUSE_TRAIN, Mode::kTrain}, {TWINFUSE_FROZEN, Mode::kFrozen}, {TWINFUSE_EVAL, Mode::kEval}});
  expect_same<ParameterKind>({{TWINFUSE_CONV_WEIGHT, kConvWeight},
                              {TWINFUSE_LINEAR_WEIGHT, kLinearWeight},
                              {TWINFUSE_PLAIN_BIAS, kBias},
                              {TWINFUSE_NORM_WEIGHT, kBnWeight},
                              {TWINFUSE_NORM_BIAS, kBnBias},
                              {TWINFUSE_RUNNING_MEAN, kRunningMean},
                              {TWINFUSE_RUNNING_VAR, kRunningVar}});
  EXPECT_EQ(twinfuse_version(), version());
  EXPECT_THAT(twinfuse_version(), testing::StartsWith(std::to_string(TWINFUSE_VERSION_MAJOR) + "." +
                                                      std::to_string(TWINFUSE_VERSION_MINOR) + "."));
}

template <class Struct>
struct Later {
  Struct known;
  std::int64_t added;
};

TEST(CStructs, OfALaterVersionWorkUnlessTheySetWhatThisOneLacks) {
  Later<twinfuse_context_options> options{TWINFUSE_CONTEXT_OPTIONS_INIT, 0};
  options.known.size = sizeof(options);
  options.known.backend = TWINFUSE_BACKEND_REFERENCE;
  const auto context = own(twinfuse_context_destroy,
                           [&](auto** made) { return twinfuse_context_create(&options.known, made); });

  Later<twinfuse_context_info> info{{.size = sizeof(info)}, 77};
  must(twinfuse_context_get_info(context.get(), &info.known));
  EXPECT_EQ(info.known.backend, TWINFUSE_BACKEND_REFERENCE);
  EXPECT_EQ(info.known.size, sizeof(info));
  EXPECT_EQ(info.added, 77);

  options.added = 1;
  twinfuse_context* other = context.get();
  EXPECT_THAT(refusal(twinfuse_context_create(&options.known, &other)), HasSubstr("does not have"));
  EXPECT_EQ(other, nullptr);
}

// These sizes never change.
TEST(CStructs, OfTheFirstReleaseWork) {
  twinfuse_context_options context_options;
  twinfuse_layer_options layer_options;
  twinfuse_plan_options plan_options;
  must(twinfuse_context_options_init(&context_options, 104));
  must(twinfuse_layer_options_init(&layer_options, 152, TWINFUSE_BIAS));
  must(twinfuse_plan_options_init(&plan_options, 80));
  EXPECT_EQ(context_options.device, -1);
  layer_options.in_channels = 3;
  const auto context = cpu_context(context_options);
  const auto layer = make_layer(layer_options);
  const auto plan = make_plan(context.get(), layer.get(), plan_options);

  twinfuse_context_info context_info{.size = 64};
  twinfuse_parameter_info parameter{.size = 120};
  twinfuse_plan_info plan_info{.size = 216};
  const twinfuse_call call{.size = 152};
  must(twinfuse_context_get_info(context.get(), &context_info));
  must(twinfuse_layer_get_parameter(layer.get(), 0, &parameter));
  must(twinfuse_plan_get_info(plan.get(), &plan_info));
  EXPECT_EQ(parameter.elements, 3);
  EXPECT_EQ(plan_info.output.dtype, TWINFUSE_F32);
  EXPECT_THAT(refusal(twinfuse_forward(plan.get(), &call)), HasSubstr("parameters"));
}

TEST(CStructs, WithoutTheirSizeAreRefused) {
  for (const std::size_t size : {std::size_t{0}, std::size_t{8}, ~std::size_t{0}}) {
    const twinfuse_layer_options options{.size = size};
    twinfuse_layer* layer = nullptr;
    EXPECT_THAT(refusal(twinfuse_layer_create(&options, &layer)), HasSubstr("_INIT"));
    twinfuse_context_info info{.size = size};
    EXPECT_THAT(refusal(twinfuse_context_get_info(cpu_context().get(), &info)), HasSubstr("_INIT"));
  }
}

TEST(CFunctions, NameANullArgument) {
  char* text = nullptr;
  twinfuse_layer* layer = nullptr;
  twinfuse_plan* plan = nullptr;
  const twinfuse_call call = TWINFUSE_CALL_INIT;
  const twinfuse_plan_options options = TWINFUSE_PLAN_OPTIONS_INIT;
  EXPECT_THAT(refusal(twinfuse_context_create(nullptr, nullptr)), HasSubstr("context is null"));
  EXPECT_THAT(refusal(twinfuse_context_describe(nullptr, &text)), HasSubstr("context is null"));
  EXPECT_THAT(refusal(twinfuse_layer_create(nullptr, &layer)), HasSubstr("options is null"));
  EXPECT_THAT(refusal(twinfuse_layer_parse(nullptr, &layer, nullptr)), HasSubstr("spec is null"));
  EXPECT_THAT(refusal(twinfuse_layer_sequence(nullptr, nullptr, 1, &layer)), HasSubstr("members is null"));
  EXPECT_THAT(refusal(twinfuse_plan_create(cpu_context().get(), nullptr, &options, &plan)),
              HasSubstr("layer is null"));
  EXPECT_THAT(refusal(twinfuse_forward(nullptr, &call)), HasSubstr("plan is null"));
  EXPECT_THAT(refusal(twinfuse_backward(nullptr, nullptr)), HasSubstr("call is null"));
}

}  // namespace
}  // namespace twinfuse::test
