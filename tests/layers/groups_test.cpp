// Several ops in one kernel, through whole plans.
#include <gmock/gmock.h>

#include <set>

#include "base/text.hpp"
#include "compat/lab.hpp"
#include "ops/group.hpp"
#include "support/op_catalogue.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {
namespace {

using core::Op;
using core::Port;
using ::testing::HasSubstr;

constexpr const char* kGroupedBlocks =
    "bottleneck n=2 c=8 h=6 w=6 width=2 dtype=f16; bottleneck width=2; bottleneck width=2";

TEST(Groups, ShareOnlyThePortsOfTheirLink) {
  std::set<core::Link> links;
  for (const Op& op : every_op(8, DType::kF16)) {
    if (!op.is_pair() || op.attached != core::Attached{}) continue;
    SCOPED_TRACE(core::describe(op));
    links.insert(op.companion.link);
    std::set<Port> places;
    std::size_t count = 0;
    for (const core::Member& member : core::members(op)) {
      for (const core::PortInfo& info : core::ports(member.op)) places.insert(member.place(info.port));
      count += core::ports(member.op).size();
    }
    EXPECT_EQ(count - places.size(), op.companion.link == core::Link::kDyAndX ? 2 : 1);
    EXPECT_EQ(core::ports(op).size(), places.size());
  }
  EXPECT_EQ(links.size(), 3);
}

TEST(Groups, AreFoundByEachRule) {
  Lab lab(everything);
  const Rig rig(lab.context({.tune = false}),
                core::text(kGroupedBlocks, "; basic; convbn k=8 r=1; convbn k=8 r=1"));
  for (const char* group : {"relu>conv_forward+stats", "pivot)>gram_products", "pivot)>products",
                            "pivot)>data_grad+correction", "&weight_grad", " bn_apply>data_grad",
                            "(bn_apply)>data_grad", "stats>finalize", "gram_moments>finalize"})
    EXPECT_THAT(core::text(rig.plan().report()), HasSubstr(group));
}

TEST(Groups, JoinALinearLayerToItsSmallOpsToSaveAMicrosecond) {
  Lab lab([](const std::string& /*backend*/, const Op& op) {
    return Ways{{.microseconds = op.is_group() ? 3.0 : 2.0}};
  });
  const Rig rig(lab.context(),
                "network n=4 c=8 h=3 w=3; avgpool; conv name=a k=2 r=1 bias=1; activation act=silu; "
                "conv name=b k=8 r=1 bias=1; activation name=c act=sigmoid; multiply in=x,c");
  for (const char* group :
       {"bias>copy+silu", "bias>copy+sigmoid", "data_grad>silu_grad", "weight_grad&bias_grad"})
    EXPECT_THAT(core::text(rig.plan().report()), HasSubstr(group));
}

TEST(Groups, StayApartWhereThatIsQuicker) {
  Lab lab([](const std::string& /*backend*/, const Op& op) {
    return op.attached.finalize ? Ways{} : Ways{{.microseconds = op.is_group() ? 21.0 : 10.0}};
  });
  for (const OpReport& op : Rig(lab.context(), kGroupedBlocks).plan().report().ops)
    EXPECT_THAT(op.op, ::testing::Not(::testing::ContainsRegex("[>&]")));
}

TEST(Groups, HaveEachConvolutionCompared) {
  const auto compared = [](bool groups) {
    Lab lab([=](const std::string& backend, const Op& op) {
      return groups || !op.is_group() ? everything(backend, op) : Ways{};
    });
    const Context context = lab.context({.tune = false, .check_every = 1});
    const Rig rig(context, kGroupedBlocks);
    rig.forward(true);
    rig.backward(true);
    std::int64_t convolutions = 0;
    for (const PairCount& pair : context.check_summary().pairs) convolutions += pair.convolutions;
    return convolutions;
  };
  EXPECT_GE(compared(false), 27);
  EXPECT_EQ(compared(true), compared(false));
}

TEST(Groups, NameTheLayerOfTheOpThatIsWrong) {
  Lab lab(everything);
  const Context context = lab.context({.tune = false,
                                       .check_every = 1,
                                       .on_mismatch = OnMismatch::kLog,
                                       .log = [](LogLevel, const std::string&) {},
                                       .fault = {PlantedFault::Kind::kBorderRow, "1.conv1"}});
  const Rig rig(context, kGroupedBlocks);
  ASSERT_THAT(core::text(rig.plan().report()),
              HasSubstr("0.conv3: (tail+relu+pivot)>conv_forward+scale+bias+add+relu>conv_forward"));
  rig.forward(true);
  const std::vector<Mismatch> mismatches = context.check_summary().first_mismatches;
  ASSERT_EQ(mismatches.size(), 1);
  EXPECT_EQ(mismatches.front().layer, "1.conv1");
}

TEST(Groups, GoOnWithRightResultsAfterABan) {
  const std::string spec = "bottleneck n=2 c=8 h=6 w=6 width=2 dtype=f64; bottleneck width=2";
  Lab lab([](const std::string& backend, const Op& op) {
    if (op.kind == core::OpKind::kDataGrad && op.companion.kind == core::OpKind::kProducts)
      return Ways{{.flaw = Flaw::kSpoilsDx}};
    return op.kind == core::OpKind::kProducts && backend != "native" ? Ways{} : everything(backend, op);
  });
  lab.flaws_show = false;
  const Context context = lab.context({.tune = false,
                                       .check_every = 1,
                                       .on_mismatch = OnMismatch::kBan,
                                       .log = [](LogLevel, const std::string&) {}});
  const Rig rig(context, spec), plain(reference_context(), spec);
  lab.flaws_show = true;
  for (const Rig* each : {&rig, &plain}) {
    each->forward(each == &rig);
    each->backward(each == &rig);
  }
  EXPECT_EQ(context.check_summary().mismatches, 1);
  for (const auto& [name, values] : plain.results())
    EXPECT_THAT(rig.get(name), ::testing::Pointwise(::testing::DoubleNear(1e-8), values)) << name;
}

TEST(Groups, LeaveTheZerosInAGradientThatLeavesItsBlock) {
  std::string spec =
      "network n=2 c=8 h=8 w=8 dtype=f64; conv name=a k=8 r=3 pad=1; batchnorm name=b; activation name=t "
      "act=relu; "
      "conv name=near k=8 r=1";
  for (int i = 0; i < 18; ++i)
    spec += core::text("; batchnorm name=b", i, "; activation act=relu; conv name=c", i, " k=8 r=3 pad=1");
  Lab lab(everything);
  const Context context = lab.context({.tune = false, .check_every = 1});
  const Rig rig(
      context,
      spec + "; conv name=down k=8 r=3 pad=1 stride=2; conv name=far in=t k=8 r=1 stride=2; add in=down,far");
  rig.forward(true);
  rig.backward(true);
  EXPECT_THAT(core::text(rig.plan().report()), ::testing::Not(HasSubstr("spread")));
  EXPECT_GT(context.check_summary().regions, 2);
  EXPECT_EQ(context.check_summary().mismatches, 0);
}

TEST(Groups, AddAStridedProjectionsGradientWithoutItsZeros) {
  for (const char* size : {"h=6 w=8", "h=5 w=7", "h=1 w=1"}) {
    const std::string spec =
        core::text("bottleneck n=3 c=8 width=4 dtype=f64 ", size, "; bottleneck width=2 stride=2");
    Lab lab(everything);
    const Rig rig(lab.context({.tune = false}), spec), plain(reference_context(), spec);
    EXPECT_EQ(core::text(rig.plan().report()).find("spread=2") != std::string::npos, size[2] != '1') << size;
    for (const Rig* each : {&rig, &plain}) {
      each->forward();
      each->backward();
    }
    EXPECT_LT(relative_error(rig.get("dx"), plain.get("dx")), 1e-8) << size;
  }
}

TEST(Groups, NeedNoXThatOnlyAWeightGradientWouldRead) {
  Lab lab(everything);
  const Rig rig(lab.context({.tune = false}), "convbn n=2 c=8 h=6 w=6 k=8 r=1");
  rig.forward();
  rig.backward();
  const Values dx = rig.get("dx");
  BackwardArgs args = rig.backward_args();
  args.x = {};
  args.gradients = {};
  rig.plan().backward(args);
  EXPECT_EQ(rig.get("dx"), dx);
}

constexpr const char* kPooledStem =
    "convbn n=2 c=3 h=12 w=10 k=8 r=3 pad=1 act=relu dtype=f64; maxpool r=3 stride=2 pad=1";

TEST(Groups, GiveTheStemsNormItsGradientsWithoutTheImages) {
  Lab lab(everything);
  const Rig rig(lab.context({.tune = false}), kPooledStem, {.input_gradient = false}),
      plain(reference_context(), kPooledStem, {.input_gradient = false});
  ASSERT_THAT(core::text(rig.plan().report()), HasSubstr("(max_pool_grad+bn_apply)>weight_grad"));
  rig.forward();
  BackwardArgs args = rig.backward_args();
  std::vector<TensorView> gradients(args.gradients.begin(), args.gradients.end());
  gradients.front() = args.x = {};
  args.gradients = gradients;
  rig.plan().backward(args);
  plain.forward();
  plain.backward();
  EXPECT_LT(relative_error(rig.get("grad.0.bn.weight"), plain.get("grad.0.bn.weight")), 1e-8);
  rig.backward();
  EXPECT_LT(relative_error(rig.get("grad.0.conv.weight"), plain.get("grad.0.conv.weight")), 1e-8);
}

TEST(Groups, DoNotSaveATransientResult) {
  const auto saved_bytes = [](bool transient) {
    Lab lab([=](const std::string& /*backend*/, const Op& op) {
      if (op.attached.tail == core::Made::kTransient) return Ways{{.microseconds = transient ? 0.5 : 50.0}};
      const bool saved_by_gram = op.kind == core::OpKind::kTailGrad || op.kind == core::OpKind::kNorm ||
                                 op.kind == core::OpKind::kBnApply || op.attached.bn_apply != core::Made::kNo;
      return Ways{{.microseconds = saved_by_gram ? 100.0 : 1.0}};
    });
    const Rig rig(lab.context(), "bottleneck n=4 c=32 h=8 w=8 width=16 dtype=f16");
    EXPECT_THAT(core::text(rig.plan().report()), HasSubstr("from the Gram matrix"));
    return rig.plan().saved_bytes();
  };
  constexpr std::size_t kInner = std::size_t{4} * 8 * 8 * 16 * 2,
                        kScaleAndBias = 2 * core::Device::kAlignment;
  EXPECT_EQ(saved_bytes(true) + kInner, saved_bytes(false) + kScaleAndBias);
}

TEST(Groups, HaveTheirTransientResultsChecked) {
  Lab lab([](const std::string& backend, const Op& op) {
    const bool flawed = op.attached.bn_apply == core::Made::kTransient;
    return flawed ? Ways{{.flaw = Flaw::kSpoilsTransient}} : everything(backend, op);
  });
  lab.flaws_show = false;
  const Context context = lab.context({.tune = false,
                                       .check_every = 1,
                                       .on_mismatch = OnMismatch::kLog,
                                       .log = [](LogLevel, const std::string&) {}});
  const Rig rig(context, kPooledStem, {.input_gradient = false});
  lab.flaws_show = true;
  rig.forward(true);
  rig.backward(true);
  const std::vector<Mismatch> mismatches = context.check_summary().first_mismatches;
  ASSERT_FALSE(mismatches.empty());
  EXPECT_EQ(mismatches.front().layer, "0.bn");
  EXPECT_THAT(mismatches.front().op, ::testing::StartsWith("max_pool_grad+bn_apply "));
}

TEST(Groups, AreAdmittedOnlyIfTheyAreTheSameWithoutTheirTransientResults) {
  Lab lab([](const std::string& backend, const Op& op) {
    const bool flawed = op.attached.bn_apply == core::Made::kTransient;
    return flawed ? Ways{{.flaw = Flaw::kNeedsTransient}} : everything(backend, op);
  });
  const Rig rig(lab.context({.log = [](LogLevel, const std::string&) {}}), kPooledStem,
                {.input_gradient = false});
  EXPECT_THAT(core::text(rig.plan().report()), HasSubstr("two runs differ: dw"));
}

TEST(Groups, LoseABannedKernelWithOrWithoutItsFinalize) {
  Lab lab([](const std::string& backend, const Op& op) {
    const bool flawed =
        backend == "native" && op.kind == core::OpKind::kConvForward && op.convolves_and_sums();
    return flawed ? Ways{{"fast", 1, Flaw::kBorderRow}} : everything(backend, op);
  });
  lab.flaws_show = false;
  const Context context = lab.context(
      {.check_every = 1, .on_mismatch = OnMismatch::kBan, .log = [](LogLevel, const std::string&) {}});
  const std::string spec = "convbn n=2 c=8 h=6 w=6 k=8 r=1";
  const Rig rig(context, spec);
  ASSERT_THAT(rig.plan().report().ops.front().op, HasSubstr(">finalize"));
  lab.flaws_show = true;
  rig.forward(true);
  lab.flaws_show = false;
  const Rig again(context, spec);
  for (const OpReport& op : again.plan().report().ops) EXPECT_NE(op.runs.front().plan, "fast");
}

TEST(Groups, AreFollowedWithoutTimingWhereARuleFitsAtOneSizeOnly) {
  Lab lab([](const std::string& /*backend*/, const Op& op) {
    return Ways{{.microseconds = op.is_group() ? 1.0 : 10.0}};
  });
  const Context context = lab.context();
  for (const int side : {13, 12, 15}) {
    const std::string spec = core::text("network n=2 c=3 dtype=f64 h=", side, " w=", side,
                                        "; conv name=a k=8 r=3 pad=1; batchnorm name=b; activation act=relu; "
                                        "maxpool r=3 stride=2 pad=1 ceil=1");
    const int timings = lab.timings;
    const Rig rig(context, spec, {.input_gradient = false}),
        plain(reference_context(), spec, {.input_gradient = false});
    EXPECT_EQ(lab.timings > timings, side == 13);
    for (const Rig* each : {&rig, &plain}) {
      each->forward();
      each->backward();
    }
    EXPECT_LT(relative_error(rig.get("grad.a.weight"), plain.get("grad.a.weight")), 1e-8);
  }
}

TEST(Groups, KeepTheirDecisionsWhereOnlyTheTunedSizeHasALinearLayer) {
  Lab lab([](const std::string& /*backend*/, const Op& op) {
    return op.companion.kind == core::OpKind::kWeightGrad
               ? Ways{}
               : Ways{{.microseconds = op.is_group() ? 1.0 : 10.0}};
  });
  const Context context = lab.context();
  for (const int side : {1, 4}) {
    const Rig rig(context, core::text("network n=4 c=8 h=", side, " w=", side,
                                      "; batchnorm name=a; activation act=relu; conv name=b k=8 r=1 bias=1; "
                                      "activation act=silu; conv name=c k=8 r=1; batchnorm name=d"));
    for (const OpReport& op : rig.plan().report().ops) EXPECT_EQ(op.runs.size(), 1U) << op.op;
  }
}

TEST(Groups, PassTheAuditWhereANormIsFinalizedInTheBlockBefore) {
  Lab lab([](const std::string& backend, const Op& op) {
    return op.attached.finalize && !op.is_pair() ? Ways{} : everything(backend, op);
  });
  const Context context = lab.context({.tune = false, .check_every = 1});
  const Rig rig(context, kGroupedBlocks);
  ASSERT_THAT(core::text(rig.plan().report()), HasSubstr("relu>conv_forward+stats>finalize"));
  rig.forward(true);
  EXPECT_EQ(context.check_summary().regions, 3);
  EXPECT_EQ(context.check_summary().mismatches, 0);
}

}  // namespace
}  // namespace twinfuse::test
