#include <cmath>
#include <set>
#include <thread>

#include "c/handles.hpp"

namespace twinfuse::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using Floats = std::vector<float>;

twinfuse_tensor pixels(Floats& values) { return {values.data(), TWINFUSE_F32, 4, {1, 2, 2, 1}}; }
twinfuse_tensor one(float& value, int rank) { return {&value, TWINFUSE_F32, rank, {1, 1, 1, 1}}; }

// y = relu(bn(w x) + z) on four pixels of one channel. The normalized values are -1, 1, -1 and 1.
struct Step {
  explicit Step(const twinfuse_context_options& with = TWINFUSE_CONTEXT_OPTIONS_INIT)
      : context(cpu_context(with)) {
    twinfuse_layer_options options = TWINFUSE_LAYER_OPTIONS_INIT(TWINFUSE_CONV_BN);
    options.in_channels = options.out_channels = options.residual = options.relu = 1;
    layer = make_layer(options);
    twinfuse_plan_options input = TWINFUSE_PLAN_OPTIONS_INIT;
    input.h = input.w = 2;
    plan = make_plan(context.get(), layer.get(), input);
    must(twinfuse_plan_get_info(plan.get(), &info));
    call.saved = allocate(call.saved_bytes = info.saved_bytes);
    call.workspace = allocate(call.workspace_bytes = info.workspace_bytes_any_layout);
  }

  void* allocate(std::size_t bytes) {
    buffers.push_back(own(twinfuse_buffer_destroy,
                          [&](auto** made) { return twinfuse_buffer_create(context.get(), bytes, made); }));
    return twinfuse_buffer_data(buffers.back().get());
  }

  twinfuse_status forward() const { return twinfuse_forward(plan.get(), &call); }
  twinfuse_status backward() const { return twinfuse_backward(plan.get(), &call); }

  std::shared_ptr<twinfuse_context> context;
  std::shared_ptr<twinfuse_layer> layer;
  std::shared_ptr<twinfuse_plan> plan;
  std::vector<std::shared_ptr<twinfuse_buffer>> buffers;
  twinfuse_plan_info info = TWINFUSE_PLAN_INFO_INIT;

  Floats x{1, 3, 1, 3}, z{0, 0, 5, 0}, y = Floats(4), dy{1, 2, 4, 8}, dx = Floats(4), dz = Floats(4);
  float w = 2, gamma = 3, beta = 1, mean = 0, variance = 1, dw = 0, dgamma = 0, dbeta = 0;
  twinfuse_tensor tensors[6]{pixels(x), pixels(z), pixels(y), pixels(dy), pixels(dx), pixels(dz)};
  twinfuse_tensor parameters[5]{one(w, 4), one(gamma, 1), one(beta, 1), one(mean, 1), one(variance, 1)};
  twinfuse_tensor gradients[5]{one(dw, 4), one(dgamma, 1), one(dbeta, 1)};
  twinfuse_call call{sizeof(call), &tensors[0], &tensors[1], &tensors[2], &tensors[3],
                     &tensors[4],  &tensors[5], 5,           parameters,  gradients};
};

auto near(const Floats& values) { return Pointwise(FloatNear(1e-4F), values); }

TEST(CCalls, GiveTheValuesWorkedOutByHand) {
  Step step;
  step.context.reset();  // The plan keeps what it needs.
  step.layer.reset();
  must(step.forward());
  EXPECT_THAT(step.y, near({0, 4, 3, 4}));
  EXPECT_THAT((Floats{step.mean, step.variance}), near({0.4F, 0.9F + 0.1F * 16 / 3}));
  must(step.backward());
  EXPECT_THAT(step.dz, near({0, 2, 4, 8}));
  EXPECT_THAT(step.dx, near({-6, -9, 6, 9}));
  EXPECT_THAT((Floats{step.dgamma, step.dbeta}), near({6, 14}));
}

TEST(CCalls, PassOnTheirOptions) {
  Step step;
  std::set<std::size_t> announced;
  step.call.keep_running_statistics = step.call.accumulate = 1;
  step.call.user = &announced;
  step.call.on_gradient = [](void* user, std::size_t index) {
    static_cast<std::set<std::size_t>*>(user)->insert(index);
  };
  step.tensors[1] = {step.z.data(), TWINFUSE_F32, 4, {1, 2, 2, 1}, {4, 1, 2, 1}, 1};  // Transposed.
  step.dbeta = 100;
  must(step.forward());
  must(step.backward());
  EXPECT_THAT(step.y, near({0, 9, 0, 4}));
  EXPECT_EQ(step.mean, 0);
  EXPECT_EQ(step.dbeta, 110);
  EXPECT_THAT(announced, ElementsAre(0, 1, 2));
}

TEST(CCalls, SynchronizeThroughTheHook) {
  Step step;
  int32_t result = 0;
  twinfuse_plan_options options = TWINFUSE_PLAN_OPTIONS_INIT;
  options.h = options.w = 2;
  options.user = &result;
  options.all_reduce = [](void* user, double* values, size_t count, void* /*stream*/) {
    for (size_t i = 0; i < count; ++i) values[i] *= 2;  // A second rank with the same batch.
    return *static_cast<int32_t*>(user);
  };
  step.plan = make_plan(step.context.get(), step.layer.get(), options);
  must(twinfuse_plan_get_info(step.plan.get(), &step.info));
  step.call.saved = step.allocate(step.call.saved_bytes = step.info.saved_bytes);
  step.call.workspace = step.allocate(step.call.workspace_bytes = step.info.workspace_bytes_any_layout);

  result = 42;
  EXPECT_EQ(step.forward(), TWINFUSE_DEVICE_ERROR);
  EXPECT_THAT(twinfuse_last_error(), HasSubstr("all_reduce hook returned 42"));
  result = 0;
  must(step.forward());
  must(step.backward());
  EXPECT_THAT((Floats{step.mean, step.variance}), near({0.4F, 0.9F + 0.1F * 32 / 7}));
  EXPECT_THAT(step.dx, near({-6, -9, 6, 9}));
  EXPECT_THAT((Floats{step.dgamma, step.dbeta}), near({6, 14}));
}

TEST(CCalls, RefuseBadTensors) {
  Step step;
  step.tensors[0].rank = 5;
  EXPECT_THAT(refusal(step.forward()), HasSubstr("rank 5"));
  step.tensors[0].rank = 4;
  step.tensors[0].dtype = 4;
  EXPECT_THAT(refusal(step.forward()), HasSubstr("4 is not a dtype"));
  step.tensors[0].dtype = TWINFUSE_F32;
  step.call.parameters = nullptr;
  EXPECT_THAT(refusal(step.forward()), HasSubstr("parameters is null"));
  std::thread([] { EXPECT_STREQ(twinfuse_last_error(), ""); }).join();
}

TEST(CCalls, Fold) {
  Step step;
  step.mean = 5;
  step.variance = 4;
  float weight = 0, bias = 0;
  const twinfuse_tensor to_weight = one(weight, 4), to_bias = one(bias, 1);
  const auto folded = own(twinfuse_layer_destroy, [&](auto** made) {
    return twinfuse_layer_fold(step.context.get(), step.layer.get(), step.parameters, 5, &to_weight, &to_bias,
                               nullptr, made);
  });
  EXPECT_THAT((Floats{weight, bias}), near({3, -6.5F}));
  EXPECT_EQ(twinfuse_layer_parameter_count(folded.get()), 2);
}

TEST(CChecks, ReportAPlantedFaultAsAStatusOrInTheLog) {
  std::string log;
  twinfuse_context_options options = TWINFUSE_CONTEXT_OPTIONS_INIT;
  options.check_every = 3;
  options.fault = TWINFUSE_FAULT_BIASED_VARIANCE;
  options.fault_layer = "bn";
  options.user = &log;
  options.log = [](void* user, std::int32_t level, const char* message) {
    if (level == TWINFUSE_LOG_WARNING) *static_cast<std::string*>(user) += message;
  };
  Step failing(options);
  EXPECT_EQ(twinfuse_check_due(failing.context.get(), 5), 0);
  failing.call.check = twinfuse_check_due(failing.context.get(), 6);
  EXPECT_EQ(failing.forward(), TWINFUSE_MISMATCH);
  EXPECT_THAT(twinfuse_last_error(), HasSubstr("running_var"));

  options.on_mismatch = TWINFUSE_MISMATCH_BANS;
  Step banning(options);
  banning.call.check = 1;
  must(banning.forward());
  EXPECT_THAT(log, HasSubstr("running_var"));
  must(twinfuse_plan_get_info(banning.plan.get(), &banning.info));
  EXPECT_EQ(banning.info.outdated, 1);
  twinfuse_context_info info = TWINFUSE_CONTEXT_INFO_INIT;
  must(twinfuse_context_get_info(banning.context.get(), &info));
  EXPECT_EQ(info.mismatches, 1);
  EXPECT_THAT(
      text_of([&](char** text) { return twinfuse_check_report(banning.context.get(), TWINFUSE_JSON, text); }),
      HasSubstr("\"mismatches\":1"));
}

struct Pool {
  twinfuse_context_options options() {
    twinfuse_context_options result = TWINFUSE_CONTEXT_OPTIONS_INIT;
    result.user = this;
    result.allocate = [](void* user, std::size_t bytes) -> void* {
      Pool& pool = *static_cast<Pool*>(user);
      if (pool.full) return nullptr;
      ++pool.taken;
      return static_cast<char*>(std::aligned_alloc(256, bytes + 256)) + pool.offset;
    };
    result.release = [](void* user, void* data) {
      Pool& pool = *static_cast<Pool*>(user);
      ++pool.returned;
      std::free(static_cast<char*>(data) - pool.offset);
    };
    return result;
  }

  bool full = false;
  int offset = 0, taken = 0, returned = 0;
};

TEST(CAllocator, ServesChecksAndBuffersAndGetsAllBack) {
  Pool pool;
  {
    Step step(pool.options());
    const int before = pool.taken;
    must(step.forward());
    EXPECT_EQ(pool.taken, before);
    step.call.check = 1;
    must(step.forward());
    EXPECT_GT(pool.taken, before);
    EXPECT_EQ(pool.taken - pool.returned, step.buffers.size());
  }
  EXPECT_EQ(pool.taken, pool.returned);
}

TEST(CAllocator, ThatFailsGivesAClearError) {
  Pool pool{.full = true};
  twinfuse_context_options options = pool.options();
  const auto context = cpu_context(options);
  twinfuse_buffer* buffer = nullptr;
  EXPECT_EQ(twinfuse_buffer_create(context.get(), 10, &buffer), TWINFUSE_OUT_OF_MEMORY);
  pool = {.offset = 16};
  EXPECT_THAT(refusal(twinfuse_buffer_create(context.get(), 10, &buffer)), HasSubstr("aligned to 256"));
  EXPECT_EQ(pool.returned, 1);

  options.release = nullptr;
  twinfuse_context* half = nullptr;
  EXPECT_THAT(refusal(twinfuse_context_create(&options, &half)), HasSubstr("both allocate and release"));
}

}  // namespace
}  // namespace twinfuse::test
