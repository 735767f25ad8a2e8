// What callers see of layers: parameter names, modes, modules, memory, and the errors for wrong calls.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "device/device.hpp"
#include "runtime/memory_map.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kSpec = "convbn n=2 c=4 h=3 w=3 k=4 r=3 pad=1 act=relu residual=1";

void expect_refusal(const std::function<void()>& action, std::initializer_list<const char*> words) {
  const std::string message = error_of(ErrorCode::kInvalidArgument, action);
  for (const char* word : words) EXPECT_THAT(message, HasSubstr(word));
}

Values values_of(const TensorView& view) {
  const auto* data = static_cast<const float*>(view.data);
  return {data, data + element_count(view.shape)};
}

// A refused call must leave every output and running statistic as it was.
class WrongCall : public testing::Test {
 protected:
  void forward(const std::function<void(ForwardArgs&)>& change, std::initializer_list<const char*> words) {
    ForwardArgs args = rig.forward_args();
    change(args);
    const auto before = rig.results();
    expect_refusal([&] { rig.plan().forward(args); }, words);
    EXPECT_TRUE(rig.results() == before) << *words.begin();
  }
  void backward(const std::function<void(BackwardArgs&)>& change, std::initializer_list<const char*> words) {
    rig.forward();
    BackwardArgs args = rig.backward_args();
    change(args);
    const auto before = rig.results();
    expect_refusal([&] { rig.plan().backward(args); }, words);
    EXPECT_TRUE(rig.results() == before) << *words.begin();
  }

  Rig rig{reference_context(), kSpec};
};

TEST_F(WrongCall, ShapeOrType) {
  forward([](auto& args) { args.x.shape = {2, 4, 3, 3}; }, {"tensor x", "[2, 4, 3, 3]", "[2, 3, 3, 4]"});
  forward([](auto& args) { args.y.dtype = DType::kF16; }, {"tensor y", "f16", "f32"});
  forward([](auto& args) { args.z.strides = {1, 1}; }, {"tensor z", "2 strides"});
  forward([](auto& args) { args.y.strides = {0, 12, 4, 1}; }, {"tensor y", "stride of 0"});
  backward([](auto& args) { args.dy.shape = {2, 4}; }, {"tensor dy", "[2, 4]"});
  backward([&](auto& /*args*/) { rig.gradients[1].shape = {5}; }, {"grad.bn.weight", "[5]", "[4]"});
  forward([&](auto& /*args*/) { rig.parameters[4].dtype = DType::kI32; }, {"bn.running_var", "i32"});
}

TEST_F(WrongCall, NullOrMissing) {
  forward([](auto& args) { args.x.data = nullptr; }, {" x ", "null"});
  forward([](auto& args) { args.z = {}; }, {"tensor z", "not given"});
  forward([](auto& args) { args.y = {}; }, {"tensor y", "not given"});
  forward([](auto& args) { args.x.data = core::advance(args.x.data, 1); }, {" x ", "aligned"});
  forward([](auto& args) { args.saved.data = nullptr; }, {"saved buffer", "null"});
  forward([](auto& args) { args.parameters = args.parameters.first(3); }, {"3 parameters", "5"});
  backward([](auto& args) { args.dy = {}; }, {"tensor dy", "not given"});
  backward([](auto& args) { args.gradients = args.gradients.first(3); }, {"3 gradients", "5"});
  forward([&](auto& /*args*/) { rig.parameters[2].data = nullptr; }, {"bn.bias", "null"});
}

TEST_F(WrongCall, SmallBuffers) {
  const std::size_t saved = rig.plan().saved_bytes(), dense = rig.plan().workspace_bytes();
  forward([&](auto& args) { args.saved.bytes = saved - 1; }, {"saved buffer", std::to_string(saved).c_str()});
  backward([&](auto& args) { args.workspace.bytes = dense - 1; },
           {"workspace", std::to_string(dense).c_str()});
  forward(
      [&](auto& args) {
        args.workspace.bytes = dense;
        args.x.strides = {36, 3, 1, 9};
      },
      {"tensor x", "Layouts::kAny"});
}

TEST_F(WrongCall, Overlap) {
  forward([](auto& args) { args.y = args.x; }, {"of x", "of y"});
  forward([](auto& args) { args.workspace.data = args.saved.data; }, {"workspace", "saved buffer"});
  backward([](auto& args) { args.dz = args.dx; }, {"of dx", "of dz"});
  backward([](auto& args) { args.dx = args.dy; }, {"of dx", "of dy"});
  backward([&](auto& /*args*/) { rig.gradients[2] = rig.gradients[1]; }, {"grad.bn.weight", "grad.bn.bias"});
}

TEST_F(WrongCall, OverlapOfTensorsThatAreConverted) {
  forward(
      [](auto& args) {
        args.y = {args.x.data, args.x.dtype, args.x.shape, {36, 3, 1, 9}};
      },
      {"of x", "of y"});
  backward([&](auto& /*args*/) { rig.gradients[0] = rig.parameters[0]; },
           {"of conv.weight", "of grad.conv.weight"});
}

TEST(WrongRequest, WhatTheLayerDoesNotHave) {
  const Rig plain(reference_context(), "batchnorm n=2 c=4 h=3 w=3", {.input_gradient = false});
  ForwardArgs forward = plain.forward_args();
  forward.z = forward.x;
  expect_refusal([&] { plain.plan().forward(forward); }, {" z", "no residual"});
  expect_refusal([&] { plain.plan().backward({.dx = forward.y}); }, {"dx", "input_gradient"});
  expect_refusal([&] { plain.plan().backward({.dz = forward.y}); }, {"dz", "no residual"});
  for (const char* spec : {"basic n=2 c=2 h=3 w=3 mode=train,eval", "layernorm n=2 c=4 mode=eval"}) {
    const Rig rig(reference_context(), spec);
    rig.forward();
    expect_refusal([&] { rig.backward(); }, {"eval", "frozen"});
  }
}

TEST(WrongRequest, InputShapes) {
  const auto plan = [](const Layer& layer, const InputShape& input) {
    return [=] { reference_context().plan(layer, input); };
  };
  const BatchNorm norm({.channels = 4});
  const Layer shrinking = Sequential().add("stage", BasicBlock({.in_channels = 4, .stride = 2}));
  expect_refusal(plan(norm, {1, 1, 1}), {"one value per channel"});
  expect_refusal(plan(shrinking, {1, 2, 2}), {"stage.bn1", "one value per channel"});
  EXPECT_NO_THROW(plan(norm.with_mode(Mode::kFrozen), {1, 1, 1})());
  expect_refusal(plan(norm, {1 << 9, 1 << 10, 1 << 10}), {"[512, 1024, 1024, 4]", "2^31"});
  expect_refusal(plan(ConvBn({.in_channels = 1, .out_channels = 4096}), {1, 1024, 1024}), {"4096]", "2^31"});
  expect_refusal(plan(norm, {1LL << 40, 1LL << 40, 1}), {"1099511627776"});
  expect_refusal(plan(norm, {-1, 2, 2}), {"n=-1"});
  expect_refusal(plan(norm, {2, 2, 2, DType::kI32}), {"i32"});
  expect_refusal(plan(ConvBn({.in_channels = 1, .out_channels = 1, .kernel = 5}), {2, 4, 4}), {"5x5", "4x4"});
  expect_refusal(plan(Sequential().add(norm).add("head", Linear({5, 2})), {2, 1, 1}), {"head", "5", "4"});
  expect_refusal(plan(Sequential(), {2, 2, 2}), {"empty"});
  expect_refusal(plan(GlobalAvgPool(), {2, 2, 2}), {"channels"});
}

TEST(WrongRequest, Options) {
  expect_refusal([] { return ConvBn({.in_channels = 0, .out_channels = 4}); }, {"in_channels", "0"});
  expect_refusal([] { return ConvBn({.in_channels = 4, .out_channels = 6, .groups = 4}); }, {"groups", "6"});
  expect_refusal([] { return ConvBn({.in_channels = 4, .out_channels = 4, .padding = -1}); },
                 {"padding", "-1"});
  expect_refusal([] { return BasicBlock({.in_channels = 4, .stride = 0}); }, {"stride", "0"});
  expect_refusal([] { return BasicBlock({.in_channels = 4, .kernel = 0}); }, {"kernel", "0"});
  expect_refusal([] { return Bottleneck({.in_channels = 4, .width = 6, .groups = 4}); }, {"groups", "6"});
  expect_refusal([] { return BatchNorm({.channels = 4, .bn = {.eps = 0}}); }, {"eps", "0"});
  expect_refusal([] { return BatchNorm({.channels = 4, .bn = {.momentum = NAN}}); }, {"momentum", "nan"});
  expect_refusal([] { return ConvBias({.in_channels = 4, .out_channels = 4, .alpha1 = INFINITY}); },
                 {"alpha1", "inf"});
  expect_refusal([] { return LayerNorm({.channels = 4, .eps = -1}); }, {"eps", "-1"});
  expect_refusal([] { return MaxPool({.kernel = 2, .padding = 2}); }, {"padding"});
  expect_refusal([] { Sequential().add("a", Linear({2, 2})).add("a", Linear({2, 2})); }, {"a.weight"});
  expect_refusal([] { Sequential().add("a", BatchNorm({.channels = 2, .residual = true})); }, {"residual"});
  expect_refusal([] { return Context({.check_every = -1}); }, {"check_every", "-1"});
}

std::string names_and_shapes(const Layer& layer) {
  std::string all;
  for (const ParameterInfo& info : layer.parameters()) {
    all += info.name;
    for (const std::int64_t extent : info.shape) all += " " + std::to_string(extent);
    all += "; ";
  }
  return all;
}

std::string batch_norm(const std::string& name, const std::string& channels) {
  std::string all;
  for (const char* part : {".weight ", ".bias ", ".running_mean ", ".running_var "}) {
    all.append(name).append(part).append(channels).append("; ");
  }
  return all;
}

TEST(Parameters, HaveTorchvisionsNamesShapesAndOrder) {
  Sequential net;
  net.add("",
          ConvBn({.in_channels = 3, .out_channels = 8, .kernel = 7, .conv_name = "conv1", .bn_name = "bn1"}))
      .add("maxpool", MaxPool({}))
      .add("layer1", Sequential()
                         .add(BasicBlock({.in_channels = 8}))
                         .add(Bottleneck({.in_channels = 8, .width = 4, .groups = 2})))
      .add("avgpool", GlobalAvgPool())
      .add("fc", Linear({16, 10}));
  EXPECT_EQ(names_and_shapes(net),
            "conv1.weight 8 3 7 7; " + batch_norm("bn1", "8") +                                          //
                "layer1.0.conv1.weight 8 8 3 3; " + batch_norm("layer1.0.bn1", "8") +                    //
                "layer1.0.conv2.weight 8 8 3 3; " + batch_norm("layer1.0.bn2", "8") +                    //
                "layer1.1.conv1.weight 4 8 1 1; " + batch_norm("layer1.1.bn1", "4") +                    //
                "layer1.1.conv2.weight 4 2 3 3; " + batch_norm("layer1.1.bn2", "4") +                    //
                "layer1.1.conv3.weight 16 4 1 1; " + batch_norm("layer1.1.bn3", "16") +                  //
                "layer1.1.downsample.0.weight 16 8 1 1; " + batch_norm("layer1.1.downsample.1", "16") +  //
                "fc.weight 10 16; fc.bias 10; ");
  EXPECT_EQ(names_and_shapes(ConvBn({.in_channels = 2, .out_channels = 3, .kernel = {1, 7}, .bias = true})),
            "conv.weight 3 2 1 7; conv.bias 3; " + batch_norm("bn", "3"));
  EXPECT_EQ(names_and_shapes(ConvBias({2, 3})), "conv.weight 3 2 1 1; conv.bias 3; ");
  EXPECT_EQ(names_and_shapes(LayerNorm({5})), "weight 5; bias 5; ");
}

TEST(WithMode, ChangesACopyAtOrBelowAWholeName) {
  const BasicBlock block({.in_channels = 2});
  const Layer net = Sequential().add("layer1", block).add("layer10", block);
  const auto text = [](const Layer& layer) { return to_string(Spec{layer, {2, 3, 3}}); };
  const auto with = [&](const std::string& first, const std::string& second) {
    return text(parse_spec("basic n=2 c=2 h=3 w=3 mode=" + first + "; basic mode=" + second).layer);
  };
  EXPECT_EQ(text(net.with_mode(Mode::kFrozen, "layer1")), with("frozen", "train"));
  EXPECT_EQ(text(net.with_mode(Mode::kFrozen, "layer10.bn2")), with("train", "train,frozen"));
  EXPECT_EQ(text(net.with_mode(Mode::kEval)), with("eval", "eval"));
  EXPECT_EQ(text(net), with("train", "train"));
  expect_refusal([&] { net.with_mode(Mode::kEval, "layer"); }, {"'layer'"});
}

TEST(Module, GivesWhatItsPlanGivesOnItsParameters) {
  const Context context = reference_context();
  Module module(context, parse_spec(kSpec).layer);
  Rig rig(context, kSpec);
  for (std::size_t i = 0; i < rig.parameters.size(); ++i) {
    const std::string& name = rig.plan().parameters()[i].name;
    rig.set(name, values_of(module.parameters()[i]));
    rig.parameters[i].strides = rig.gradients[i].strides = module.parameters()[i].strides;
  }
  rig.forward();
  rig.backward();
  EXPECT_EQ(values_of(module.forward(rig.forward_args().x, rig.forward_args().z)), rig.get("y"));
  EXPECT_EQ(values_of(module.backward(rig.backward_args().dy)), rig.get("dx"));
  EXPECT_EQ(values_of(module.residual_gradient()), rig.get("dz"));
  EXPECT_EQ(values_of(module.gradients()[0]), rig.get("grad.conv.weight"));
  EXPECT_EQ(values_of(module.parameters()[4]), rig.get("bn.running_var"));
  module.backward(rig.backward_args().dy, /*accumulate=*/true);
  EXPECT_EQ(values_of(module.gradients()[0]).at(0), 2 * rig.get("grad.conv.weight").at(0));
}

TEST(Module, StartsFromPyTorchsValuesFixedByTheSeed) {
  const auto start = [](std::uint64_t seed, std::size_t i) {
    return values_of(Module(reference_context(), parse_spec(kSpec).layer, {.seed = seed}).parameters()[i]);
  };
  EXPECT_EQ(start(1, 0), start(1, 0));
  EXPECT_NE(start(1, 0), start(2, 0));
  const Values weights = start(1, 0);
  EXPECT_NEAR(std::ranges::max(weights), 1.0 / 6, 0.01);
  EXPECT_NEAR(std::ranges::min(weights), -1.0 / 6, 0.01);
  for (std::size_t i = 1; i < 5; ++i) EXPECT_EQ(start(1, i), Values(4, i == 1 || i == 4 ? 1 : 0));
}

TEST(Module, FollowsItsMode) {
  Module module(reference_context(), BatchNorm({.channels = 1, .bn = {.eps = 1e-12, .momentum = 1}}));
  std::vector<float> data{1, 5, 9};
  const TensorView x{data.data(), DType::kF32, {3, 1}};
  expect_refusal([&] { module.backward(x); }, {"forward"});
  module.forward(x);
  data = {5, 9, 13};
  for (const Mode mode : {Mode::kFrozen, Mode::kEval}) {
    module.set_mode(mode);
    EXPECT_THAT(values_of(module.forward(x)), ElementsAre(0, 1, 2));
  }
  expect_refusal([&] { module.backward(x); }, {"eval"});
}

TEST(Sequential, GrowsWithoutChangingItsCopies) {
  Sequential sequence;
  sequence.add(Bias({.channels = 2}));
  const Layer before = sequence;
  sequence.add(sequence).add(sequence);
  expect_refusal([&] { sequence.add("0", Bias({.channels = 2})); }, {"0.bias"});
  std::vector<std::string> names;
  for (const ParameterInfo& each : sequence.add(Bias({.channels = 2})).parameters())
    names.push_back(each.name);
  EXPECT_THAT(names, ElementsAre("0.bias", "1.0.bias", "2.0.bias", "2.1.0.bias", "3.bias"));
  EXPECT_EQ(before.parameters().size(), 1U);
}

TEST(Layers, RefuseAnUnknownActivation) {
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  expect_refusal([] { return Bias({.channels = 2, .activation = static_cast<Activation>(99)}); },
                 {"activation"});
}

TEST(MemoryMap, NeverOverlapsTwoLiveTensors) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 300; ++round) {
    std::vector<layers::Lifetime> lives(1 + below(30));
    for (layers::Lifetime& life : lives) {
      life = {1 + static_cast<std::size_t>(below(3000)), below(20)};
      life.last = life.first + below(20 - life.first);
      life.saved = life.first < 10 && life.last >= 10;
    }
    const layers::MemoryMap map = layers::map_memory(lives);
    for (std::size_t i = 0; i < lives.size(); ++i) {
      const layers::Place& a = map.places.at(i);
      ASSERT_TRUE(a.in_saved || !lives[i].saved);
      ASSERT_EQ(a.offset % core::Device::kAlignment, 0U);
      ASSERT_LE(a.offset + lives[i].bytes, a.in_saved ? map.saved_bytes : map.workspace_bytes);
      for (std::size_t j = 0; j < i; ++j) {
        const layers::Place& b = map.places[j];
        const bool together = lives[i].first <= lives[j].last && lives[j].first <= lives[i].last;
        const bool overlap = a.offset < b.offset + lives[j].bytes && b.offset < a.offset + lives[i].bytes;
        ASSERT_FALSE(together && overlap && a.in_saved == b.in_saved) << "round " << round;
      }
    }
  }
}

TEST(MemoryMap, ReusesWhatIsNotAlive) {
  EXPECT_EQ(layers::map_memory({{1024, 0, 1}, {1024, 1, 2}, {1024, 2, 3}}).workspace_bytes, 2048U);
  EXPECT_EQ(layers::map_memory({{1024, 0, 1}, {1024, 2, 9, true}}).workspace_bytes, 0U);
}

}  // namespace
}  // namespace twinfuse::test
