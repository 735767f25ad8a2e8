// The public Network: its errors, its fusions, and what works on it as on any layer.
#include "twinfuse/network.hpp"

#include <gmock/gmock.h>

#include "base/text.hpp"
#include "compat/lab.hpp"
#include "io/scratch_folder.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

std::string refusal_of(const std::function<void()>& action) {
  return error_of(ErrorCode::kInvalidArgument, action);
}

Spec network_spec(const std::string& nodes, const char* dtype = "f16") {
  return parse_spec(core::text("network n=2 c=8 h=6 w=6 dtype=", dtype, "; ", nodes));
}

// Without their shapes, on backends that run any op, so that the fewest bytes win.
std::vector<std::string> fused_ops(const std::string& nodes) {
  Lab lab(everything);
  const Spec spec = network_spec(nodes);
  std::vector<std::string> ops;
  for (const OpReport& op : lab.context({.tune = false}).plan(spec.layer, spec.input).report().ops)
    ops.push_back(op.op.substr(0, op.op.find(' ')));
  return ops;
}

TEST(NetworkErrors, NameTheNodeAndChangeNothing) {
  Network net(8), other(8);
  const Network::Value a = net.conv("a", net.x(), {4});
  const std::string before = to_string(Spec{net});
  EXPECT_THAT(refusal_of([&] { net.batch_norm("a", a); }),
              AllOf(HasSubstr("node 'a'"), HasSubstr("Another node has the name")));
  EXPECT_THAT(refusal_of([&] { net.scale("a.weight", a); }), HasSubstr("parameter has the name 'a.weight'"));
  EXPECT_THAT(refusal_of([&] { net.bias("b", other.x()); }),
              AllOf(HasSubstr("node 'b'"), HasSubstr("another network")));
  EXPECT_THAT(refusal_of([&] { net.bias("b", {}); }), HasSubstr("never set"));
  EXPECT_THAT(refusal_of([&] { net.bias("", a); }), HasSubstr("needs a name"));
  EXPECT_THAT(refusal_of([&] { net.bias("b; c", a); }), HasSubstr("letters, digits"));
  EXPECT_THAT(refusal_of([&] { net.input("dy"); }), HasSubstr("another meaning"));
  EXPECT_THAT(refusal_of([&] { net.add(a, net.x()); }),
              AllOf(HasSubstr("node 'add@2'"), HasSubstr("4 and 8 channels")));
  EXPECT_THAT(refusal_of([&] { net.conv("b", a, {.out_channels = 6, .groups = 4}); }),
              AllOf(HasSubstr("node 'b'"), HasSubstr("groups")));
  EXPECT_THAT(refusal_of([&] { net.split(a, {1, 2}); }), HasSubstr("add up to 3"));
  EXPECT_THAT(refusal_of([&] { net.upsample(a, {}); }), HasSubstr("Set one of"));
  EXPECT_THAT(refusal_of([&] { net.avg_pool(a, {.dilation = 2}); }),
              HasSubstr("dilation is for max pooling"));
  EXPECT_THAT(refusal_of([&] { net.node("avgpool name=a"); }), HasSubstr("Another node"));
  EXPECT_THAT(refusal_of([&] { net.layer("b", a, BasicBlock({.in_channels = 8})); }),
              HasSubstr("takes 8 channels"));
  EXPECT_EQ(to_string(Spec{net}), before);
}

TEST(NetworkErrors, OfShapesComeWithThePlan) {
  const auto planning = [](const std::string& nodes) { return refusal_of([&] { network_spec(nodes); }); };
  EXPECT_THAT(planning("maxpool r=2; add name=sum in=x,@1"),
              HasSubstr("sum adds [2, 6, 6, 8] and [2, 5, 5, 8]"));
  EXPECT_THAT(planning("maxpool r=2; concat in=x,@1"), HasSubstr("concat@2 concatenates"));
  EXPECT_THAT(planning("avgpool; multiply in=@1,x"), HasSubstr("The factor comes second"));
  EXPECT_THAT(planning("bias name=lost; bias name=b in=x"), HasSubstr("Nothing reads the node 'lost'"));
  EXPECT_THAT(planning("bias name=a in=later; bias name=later"),
              HasSubstr("No node before this one is 'later'"));
  EXPECT_THAT(planning("upsample name=huge size=2147483647"), HasSubstr("huge has a tensor"));
}

TEST(NetworkErrors, IncludeTheLimitOnNodes) {
  Network net(1);
  Network::Value value = net.x();
  for (int i = 0; i < 16384; ++i) value = net.activation(value, Activation::kRelu);
  EXPECT_THAT(refusal_of([&] { net.activation(value, Activation::kRelu); }),
              HasSubstr("at most 16384 nodes"));
  EXPECT_EQ(to_string(parse_spec(to_string(Spec{net}))), to_string(Spec{net}));
}

TEST(NetworkCalls, AddUpTheGradientsOfTwoOutputsOfOneNode) {
  const Rig rig(reference_context(),
                "network n=1 c=1 h=1 w=1 dtype=f64; add name=a in=x,x; output; output name=again in=a");
  rig.forward();
  rig.backward();
  EXPECT_DOUBLE_EQ(rig.get("dx").at(0), 2 * (rig.get("dy").at(0) + rig.get("grad.again").at(0)));
}

TEST(NetworkCalls, NeedEveryInputAndOutput) {
  const Rig rig(reference_context(),
                network_spec("input name=m gradient=0; multiply in=x,m; output; output name=again in=x"), {});
  ForwardArgs forward = rig.forward_args();
  forward.more_inputs = {};
  EXPECT_THAT(refusal_of([&] { rig.plan().forward(forward); }),
              HasSubstr("0 views in more_inputs, but the layer has 1"));
  rig.forward();
  EXPECT_EQ(rig.get("again"), rig.get("x"));
  BackwardArgs backward = rig.backward_args();
  backward.more_input_gradients = backward.more_inputs;
  EXPECT_THAT(refusal_of([&] { rig.plan().backward(backward); }), HasSubstr("gradient of m"));
  EXPECT_THAT(refusal_of([&] { Sequential().add(network_spec("input name=m; add in=x,m").layer); }),
              HasSubstr("several inputs"));
}

TEST(NetworkLayers, GiveTheSameAsTheLayerClassesInAnyNesting) {
  const BasicBlock block({.in_channels = 8, .out_channels = 16, .stride = 2});
  Network inlined(8);
  inlined.layer("", inlined.x(), block);
  Sequential plain, nested;
  plain.add(block).add(GlobalAvgPool());
  nested.add(inlined).add(GlobalAvgPool());
  const Spec spec{plain, {2, 6, 6}};
  const TensorFile inputs = generate_inputs(spec),
                   results = run_layer(reference_context(), parse_spec(to_string(Spec{nested, spec.input})),
                                       inputs);
  for (const auto& [name, tensor] : run_layer(reference_context(), spec, inputs).tensors)
    EXPECT_EQ(results.tensors.at(name).bytes, tensor.bytes) << name;
}

constexpr const char* kMask = "input name=m c=1 size=1 gradient=0; ";

TEST(NetworkFusions, MakeANormWithAnyStagesOnePassEachWay) {
  EXPECT_THAT(
      fused_ops(core::text(
          kMask,
          "batchnorm name=a in=x mode=frozen; multiply name=b in=a,m; add in=b,x; activation act=gelu")),
      ElementsAre("finalize", "tail+multiply+add+gelu", "bn_sums+multiply", "tail_grad+multiply+fork",
                  "add"));
  EXPECT_THAT(fused_ops(core::text(kMask,
                                   "batchnorm name=a in=x mode=frozen; activation name=b act=silu; multiply "
                                   "name=c in=b,m; add in=c,x")),
              AllOf(Contains("tail+silu+multiply+add"), Contains("tail_grad+multiply")));
}

TEST(NetworkFusions, KeepTheSumsInTheConvolutionsWhateverTheActivation) {
  const auto ops =
      fused_ops("conv name=a k=8 r=1; batchnorm name=b; activation act=hardswish; conv name=c k=8 r=1");
  EXPECT_THAT(ops, AllOf(Contains("conv_forward+stats>finalize"), Contains("data_grad+bn_sums&weight_grad"),
                         Not(Contains("hardswish_grad"))));
}

TEST(NetworkFusions, KeepTheGramFormUnderDropPath) {
  EXPECT_THAT(
      fused_ops(core::text(kMask,
                           "conv name=wide in=x k=64 r=1; conv name=a k=8 r=1; batchnorm name=b; activation "
                           "act=relu; conv name=c k=64 r=1; "
                           "batchnorm name=d; multiply name=e in=d,m; add in=e,wide; activation act=relu")),
      AllOf(Contains("gram_moments>finalize"),
            Contains("(tail+relu+pivot)>conv_forward+scale+bias+multiply+add+relu")));
}

TEST(NetworkFusions, TakeTheStatisticsOfEachChannelOnce) {
  const Rig rig(
      reference_context(),
      "network n=2 c=8 h=5 w=5 dtype=f64; batchnorm name=a; conv name=b k=4 r=1; concat name=c in=x,b; "
      "batchnorm name=d; conv name=e k=2 r=1; concat name=f in=x,b,e; batchnorm name=g; "
      "concat name=h in=c,e; batchnorm name=i; add in=g,i");
  std::vector<std::string> taken;
  for (const OpReport& op : rig.plan().report().ops) {
    if (op.op.starts_with("stats ")) taken.push_back(op.op.substr(0, op.op.find(" h=")));
  }
  EXPECT_THAT(taken, ElementsAre("stats n=2 c=8", "stats n=2 c=4", "stats n=2 c=2"));
}

TEST(NetworkFusions, ConcatenateAndSplitWithoutACopyWhereAligned) {
  const auto nodes = [](int first) {
    return core::text(
        "scale name=a; scale name=b in=x; concat name=c in=a,b; batchnorm name=d mode=frozen; slice k=",
        first, "; scale name=e; slice in=d first=", first, " k=", 16 - first,
        "; scale name=f; concat in=e,f; scale name=g");
  };
  EXPECT_THAT(fused_ops(nodes(8)), Not(Contains("copy")));
  EXPECT_THAT(fused_ops(nodes(5)), Contains("copy"));
}

// A skip, a mask and a second output, over several blocks.
constexpr const char* kSkips =
    "conv name=a k=8 r=3 pad=1; batchnorm name=a.bn; activation name=skip act=relu; maxpool r=2 stride=2; "
    "conv name=b k=8 r=3 pad=1; "
    "batchnorm name=b.bn; activation name=low act=silu; upsample name=up like=skip; concat in=skip,up; conv "
    "name=c k=8 r=3 pad=1; "
    "batchnorm name=c.bn; input name=m c=1 size=1 gradient=0; multiply name=kept in=c.bn,m; add "
    "in=kept,skip; activation act=relu; output; output name=out in=low";

TEST(NetworkChecks, CatchAWrongWiringInEveryBlock) {
  for (const char* layer : {"a.bn", "b.bn", "c.bn"}) {
    Lab lab(everything);
    const Rig rig(lab.context({.tune = false, .fault = {PlantedFault::Kind::kWrongWiring, layer}}),
                  network_spec(kSkips, "f32"), {});
    EXPECT_THAT(error_of(ErrorCode::kMismatch, [&] { rig.forward(true); }), HasSubstr("plain schedule"))
        << layer;
  }
}

TEST(NetworkChecks, AuditBothPassesOfEachBlock) {
  Lab lab(everything);
  const Context context = lab.context({.tune = false});
  const Rig rig(context, network_spec(kSkips, "f32"), {});
  rig.forward(true);
  rig.backward(true);
  EXPECT_EQ(context.check_summary().regions, 2 * rig.plan().report().schedules.size());
  EXPECT_EQ(context.check_summary().skipped, 0);
}

TEST(NetworkChecks, SaveAReplayOfTheBlock) {
  const ScratchFolder folder;
  const Context context({.backend = BackendChoice::kReference,
                         .on_mismatch = OnMismatch::kLog,
                         .replay_directory = folder / "files",
                         .cache_directory = "",
                         .fault = {PlantedFault::Kind::kBorderRow, "c"}});
  const Rig rig(context, network_spec(kSkips, "f32"), {});
  rig.forward(true);
  const Replay replay = read_replay(context.check_summary().first_mismatches.at(0).replay_file);
  EXPECT_EQ(run_layer(reference_context(), replay.spec, replay.tensors).tensors.at("y").shape,
            rig.plan().output_shape());
  EXPECT_EQ(replay.tensors.tensors.at("m").values(), rig.get("m"));
  EXPECT_TRUE(check_layer(replay.spec, replay.tensors).passed);
}

// Where f64 has a ReLU's exact zero, a 16-bit run may have a small value, which the next kink lets through.
TEST(NetworkChecks, RaiseNoAlarmOverAKinkAfterAKink) {
  for (const auto& [last, seed] : {std::pair{"activation act=relu", 14},
                                   {"maxpool r=2; activation act=relu", 12},
                                   {"multiply in=@3,x; activation act=leaky_relu", 14}}) {
    const Spec spec = network_spec(
        core::text("conv name=a k=8 r=3 pad=1; batchnorm name=b; activation act=relu; ", last), "bf16");
    const LayerCheck check =
        check_layer(spec, generate_inputs(spec, seed), {.backends = {BackendChoice::kReference}});
    EXPECT_TRUE(check.passed) << check;
  }
}

TEST(NetworkChecks, StoreAndJudgeEveryResult) {
  const Spec spec = network_spec(kSkips, "f32");
  const TensorFile inputs = generate_inputs(spec);
  const LayerCheckOptions options{.backends = {BackendChoice::kReference}};
  TensorFile stored = with_results(inputs, check_layer(spec, inputs, options).backends.at(0));
  EXPECT_TRUE(check_layer(spec, stored, options).passed);
  stored.tensors.at("out") = stored.tensors.at("grad.out");
  EXPECT_FALSE(check_layer(spec, stored, options).passed);
}

TEST(NetworkPlans, AreProfiledCachedAndFollowedAtOtherSizes) {
  const Spec spec = network_spec(kSkips, "f32");
  EXPECT_GT(profile(reference_context(), spec).ops.size(), 20);
  const ScratchFolder folder;
  Lab lab(everything);
  lab.context({.cache_directory = folder / "files"}).plan(spec.layer, spec.input);
  lab.forget();
  const Context warm = lab.context({.cache_directory = folder / "files"});
  warm.plan(spec.layer, spec.input);
  const Spec odd{spec.layer, {3, 7, 9}};
  const Rig rig(warm, odd, {.tf32 = false}), plain(reference_context(), odd, {});
  EXPECT_EQ(lab.timings, 0);
  rig.forward();
  plain.forward();
  EXPECT_LT(relative_error(rig.get("y"), plain.get("y")), 1e-5);
}

// With an equal rank beside it, each normalizes as it would alone.
TEST(NetworkPlans, SynchronizeTheirNorms) {
  const Spec spec = network_spec(kSkips, "f64");
  int calls = 0;
  const auto twice = [&](double* values, std::size_t count, Stream /*stream*/) {
    ++calls;
    for (double& value : std::span(values, count)) value *= 2;
  };
  const Rig rank(reference_context(), spec, {.all_reduce = twice}), alone(reference_context(), spec, {});
  for (const Rig* rig : {&rank, &alone}) {
    rig->forward();
    rig->backward();
  }
  EXPECT_EQ(calls, 6);
  for (const char* name : {"y", "out", "dx", "grad.a.weight", "grad.c.bn.weight"})
    EXPECT_LT(relative_error(rank.get(name), alone.get(name)), 1e-12) << name;
}

}  // namespace
}  // namespace twinfuse::test
