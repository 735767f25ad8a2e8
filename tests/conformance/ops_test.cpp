// Every op that a layer can ask for, on every backend, against the Eigen oracle.
#include <bit>
#include <regex>
#include <set>

#include "base/text.hpp"
#include "compat/select/selector.hpp"
#include "conformance/backends.hpp"
#include "conformance/hopper_pins.hpp"
#include "ops/group.hpp"
#include "ops/op_name.hpp"
#include "support/op_catalogue.hpp"
#include "support/op_run.hpp"

namespace twinfuse::test {
namespace {

std::string story(const compat::Choice& choice) {
  std::string lines;
  for (const CandidateReport& each : choice.all_rejected()) {
    lines += core::text("\n  ", each.op, ": ", each.backend, " ", each.plan, " ", to_string(each.verdict),
                        ": ", each.reason);
  }
  return lines;
}

class Ops : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 protected:
  void SetUp() override {
    if (backend() != "reference") TWINFUSE_NEED_GPU();
  }
  static std::string backend() { return std::get<0>(GetParam()); }
  static DType dtype() { return std::get<1>(GetParam()); }

  // cuDNN has plans that are wrong on awkward shapes. Admission must drop them, and leave one that is right.
  static void expect_conformance(const std::vector<std::string>& specs, bool wrong_plans_are_known) {
    const bool ours = backend() == "reference" || backend() == "native";
    const auto platform = compat::open_platform(
        backend() == "reference" ? BackendChoice::kReference : BackendChoice::kAuto, -1);
    const ContextOptions options{.cache_directory = ""};
    compat::Selector selector(platform, options);
    compat::Selector::Session session(selector);
    const auto runs_on = [&](const char* word) {
      return platform.description().find(word) != std::string::npos;
    };
    const bool pinned = runs_on("sm_90"), tiled = pinned && !runs_on("TWINFUSE_MAX_ARCH");
    int own = 0;
    for (const core::Op& op : ops_of(specs)) {
      SCOPED_TRACE(core::describe(op));
      const compat::ChoicePtr choice = session.resolve(op, {backend()});
      const bool excused = pinned ? is_known_to_be_wrong(backend(), op) : wrong_plans_are_known && !ours;
      for (const CandidateReport& each : choice->rejected)
        EXPECT_TRUE(each.verdict != Verdict::kWrong || excused) << each.plan << ": " << each.reason;
      // The Gram form and a squeeze-excite's sums have no fallback but another schedule.
      const auto is_optional = [&](const core::Member& member) {
        const core::Op& part = member.op;
        const bool needs_hopper = !tiled && part.factor() != core::Factor::kNone;
        const bool excites = part.kind == core::OpKind::kPlaneSums ||
                             part.kind == core::OpKind::kExcitedSums ||
                             (part.kind == core::OpKind::kBnApply && part.prologue.excited);
        return (excites || part.is_gram() || part.kind == core::OpKind::kProducts) &&
               (part.shape.c % 8 != 0 || needs_hopper);
      };
      if (!choice->found() && std::ranges::any_of(core::members(op), is_optional)) continue;
      EXPECT_TRUE(choice->found()) << story(*choice);
      EXPECT_EQ((ours ? tiled : pinned) ? neglected_duty(backend(), *choice) : "", "") << story(*choice);
      if (!choice->kernel_of(backend())) continue;
      ++own;
      OpRun run(op);
      run.run(platform, *choice);
      const compat::Finding finding = run.judge();
      EXPECT_TRUE(finding.judged);
      EXPECT_FALSE(finding.failed()) << finding.sentence() << story(*choice);
    }
    EXPECT_GT(own, 0);
  }
};

std::string name_of(const ::testing::TestParamInfo<Ops::ParamType>& each) {
  return core::text(std::get<0>(each.param), "_", to_string(std::get<1>(each.param)));
}

TEST_P(Ops, WithOrdinaryChannels) { expect_conformance(specs_of_every_kind(64, dtype()), false); }

TEST_P(Ops, WithOddChannels) { expect_conformance(specs_of_every_kind(35, dtype()), true); }

TEST_P(Ops, WithThreeChannels) { expect_conformance(specs_of_every_kind(3, dtype()), true); }

TEST_P(Ops, WithEveryActivation) { expect_conformance(specs_of_every_activation(64, dtype()), false); }
TEST_P(Ops, WithEveryNode) { expect_conformance(specs_of_every_node(64, dtype()), false); }
TEST_P(Ops, WithEveryNodeOnOddChannels) { expect_conformance(specs_of_every_node(35, dtype()), true); }

TEST_P(Ops, WithManyRowsOrChannels) {
  const std::string type = core::text(" dtype=", to_string(dtype()));
  expect_conformance(
      {"batchnorm n=5 c=8 h=331 w=337 act=relu" + type,
       "batchnorm n=2 c=520 h=5 w=3 act=relu residual=1" + type, "avgpool n=2 c=16 h=13 w=11" + type,
       "layernorm n=9 c=4104" + type, "layernorm n=3 c=1001" + type, "layernorm n=5000 c=8" + type},
      true);
}

class NativeOps : public Ops {};

INSTANTIATE_TEST_SUITE_P(On, NativeOps,
                         ::testing::Combine(::testing::Values("native"),
                                            ::testing::Values(DType::kF16, DType::kBF16)),
                         name_of);

// More tiles than the GPU has SMs, partial tiles on every axis, and sums over several panels.
TEST_P(NativeOps, WithManyTiles) {
  const std::string type = core::text(" dtype=", to_string(dtype()));
  expect_conformance(
      {"bottleneck n=3 c=160 h=13 w=11 width=136 k=160" + type + "; bottleneck width=72 k=160",
       "basic n=7 c=32 h=101 w=99" + type + "; bottleneck width=8 k=32; bottleneck width=8 k=32",
       "network n=7 c=160 h=53 w=51" + type +
           "; input name=m c=1 size=1 gradient=0; batchnorm name=a in=x mode=frozen; activation act=relu; "
           "conv name=b k=160 r=1; batchnorm name=c mode=frozen; multiply name=d in=c,m; add in=d,x; "
           "activation act=relu",
       "batchnorm n=7 c=136 h=53 w=51 act=silu" + type + "; convbias k=160 r=1 act=gelu"},
      false);
}

// Planes that many threads share, and more planes than there are threads.
TEST_P(NativeOps, WithSqueezeExcites) {
  std::vector<std::string> specs;
  for (const auto& [input, act] : {std::pair{"n=2 c=24 h=190 w=181", "silu"},
                                   {"n=67 c=72 h=14 w=13", "relu"},
                                   {"n=530 c=1032 h=2 w=3", "hardswish"}}) {
    const std::string start = core::text("network ", input, " dtype=", to_string(dtype()), "; ");
    specs.push_back(start + "batchnorm name=a; activation name=b act=" + act +
                    "; avgpool name=c; multiply in=b,c");
    specs.push_back(start + "conv name=a k=40 r=1; batchnorm name=b; avgpool name=c; multiply in=b,c");
  }
  expect_conformance(specs, false);
}

// Tuning may choose any of our candidates, and so each has to pass admission. Returns their names for each
// op.
std::vector<std::pair<core::Op, std::string>> admit_each_candidate(const compat::Platform& platform,
                                                                   const std::vector<std::string>& specs) {
  const core::Device::Scope scope(*platform.device);
  const auto native = std::ranges::find(platform.backends, compat::kHelper, &core::Backend::name);
  compat::TrialMemory memory(platform);
  std::vector<std::pair<core::Op, std::string>> offered;
  for (const core::Op& op : ops_of(specs)) {
    const bool is_norm = op.kind == core::OpKind::kNorm || op.family() == core::Family::kNormGradient;
    if (!op.is_convolution() && !op.is_group() && !is_norm) continue;
    SCOPED_TRACE(core::describe(op));
    std::string& names = offered.emplace_back(op, "").second;
    compat::Trial trial(platform, memory, op, true);
    for (const core::Candidate& each : (*native)->offer(op, true).candidates) {
      const core::Built built = each.build();
      names += "; " + each.name;
      EXPECT_EQ(built.plan ? trial.admit(*built.plan, each.exact, compat::Scrutiny::kFull) : built.refusal,
                "")
          << each.name;
    }
  }
  return offered;
}

std::string dropping_block(DType dtype) {
  return core::text("network n=7 c=160 h=13 w=11 dtype=", to_string(dtype),
                    "; input name=m c=1 size=1 gradient=0; conv name=a in=x k=136 r=1; batchnorm name=b; "
                    "activation act=relu; conv name=c k=160 r=1; batchnorm name=d; multiply name=e in=d,m; "
                    "add in=e,x; activation act=relu");
}

TEST_P(NativeOps, WithEachCandidateForNarrowAndDroppingBlocks) {
  const auto platform = compat::open_platform(BackendChoice::kAuto, -1);
  const bool is_hopper = std::regex_search(platform.description(), std::regex("sm_90(?!.*MAX_ARCH)"));
  const bool has_mma = runs_portable_kernels(platform.description());
  std::vector<std::string> specs = specs_of_narrow_convolutions(dtype());
  specs.push_back(dropping_block(dtype()));
  for (const auto& [op, names] : admit_each_candidate(platform, specs)) {
    const bool required = has_mma && op.is_convolution() && !op.is_group() && !op.shape.is_pointwise() &&
                          !op.half_scale && op.gate() != core::Gate::kBits;
    EXPECT_TRUE(!required || names.find("; halo") != std::string::npos) << core::describe(op);
    const core::Geometry& g = op.shape;
    const bool bundled = required && g.groups > 1 && g.c == g.k && g.c >= 4 * g.groups && g.r == 3;
    EXPECT_TRUE(!bundled || !is_hopper || names.find("; wgmma halo") != std::string::npos)
        << core::describe(op);
    const bool whole_strides = g.h % g.stride_h == 0 && g.w % g.stride_w == 0;
    const bool in_lines = g.r == 3 && g.dilation_h == 1 && whole_strides && g.c == g.k &&
                          (g.c <= 16 * g.groups || (g.c == 32 * g.groups && g.stride_h == 1));
    EXPECT_TRUE(!required || in_lines == (names.find("; line-buffer") != std::string::npos))
        << core::describe(op);
    const bool linear = g.h * g.w == 1 && op.is_convolution();
    EXPECT_EQ(names.find("; linear") != std::string::npos, linear && has_mma) << core::describe(op);
    const bool two_inputs = op.companion.link == core::Link::kDy && op.epilogue.bn_sums;
    const bool depthwise = g.groups == g.c && g.k == g.c && !op.half_scale && !two_inputs;
    EXPECT_EQ(names.find("; depthwise") != std::string::npos, depthwise) << core::describe(op);
  }
}

TEST_P(NativeOps, WithEachCandidateForDenseBlocks) {
  const auto platform = compat::open_platform(BackendChoice::kAuto, -1);
  std::string all;
  std::set<std::uint64_t> forward_depths, backward_depths;
  std::vector<std::string> specs = specs_of_dense_blocks(dtype());
  // Hopper offers most of these the pointwise kernels only under TWINFUSE_MAX_ARCH. The first two have enough
  // rows for a thread's sums to take several runs, on up to 200 multiprocessors.
  for (const char* wide :
       {"n=80 h=23 w=21 c=520; batchnorm name=a; activation act=relu; conv name=b r=1 k=1032; batchnorm "
        "name=c; activation act=relu; conv name=d r=1 k=520",
        "n=120 h=23 w=21 c=136; batchnorm name=a; activation act=silu; conv name=b r=1 k=264",
        "n=1 h=5 w=3 c=136; batchnorm name=a; activation act=relu6; conv name=b r=1 k=264; batchnorm name=c; "
        "activation act=relu; conv name=d r=1 k=72",
        "n=3 h=9 w=7 c=72; batchnorm name=a; conv name=b r=1 k=504",
        "n=3 h=9 w=7 c=88; batchnorm name=a; activation name=b act=relu; conv name=c r=1 k=272; slice name=d "
        "in=x first=8 k=80; conv name=e r=1 k=136; concat name=f in=c,e; batchnorm name=g"})
    specs.push_back(core::text("network dtype=", to_string(dtype()), " ", wide));
  for (const auto& [op, names] : admit_each_candidate(platform, specs)) {
    all += (op.has_slices() ? "sliced " : "") + core::short_name(core::describe(op)) + names + "\n";
    if (names.find("resident filter") == std::string::npos) continue;
    if (op.prologue.affine) forward_depths.insert(std::bit_ceil<std::uint64_t>(op.shape.c));
    if (op.kind == core::OpKind::kDataGrad && !op.epilogue.bn_sums)
      backward_depths.insert(std::bit_ceil<std::uint64_t>(op.shape.k));
  }
  if (!runs_portable_kernels(platform.description())) return;
  for (const char* op :
       {R"(conv_forward\+stats)", R"(prologue\+conv_forward\+stats>finalize)", R"(conv_forward\+add\+stats)",
        R"(conv_forward\+scale\+bias\+add\+relu)", R"(data_grad\+add\+bn_sums)",
        R"(data_grad\+correction\+bn_sums)", R"(prologue\+weight_grad)", "products", "sliced conv_forward",
        "sliced data_grad", "sliced weight_grad"})
    EXPECT_TRUE(std::regex_search(all, std::regex(core::text("\n", op, ";.*pointwise")))) << op;
  for (const int depth : {32, 64, 128, 256, 512})
    EXPECT_TRUE(forward_depths.contains(depth) && backward_depths.contains(depth)) << depth;
  EXPECT_TRUE(std::regex_search(all, std::regex("\nsliced conv_forward;.*resident filter")));
  EXPECT_TRUE(std::regex_search(all, std::regex(R"(\ndata_grad\S*bn_sums;.*resident filter)")));
  EXPECT_TRUE(std::regex_search(all, std::regex("\nsliced weight_grad;.*128 of x by 256")));
  for (const char* block :
       {"128 of x by 64", "64 of x by 256", "128 of dy by 64", "128 of x by 256", "128 of dy by 256"})
    EXPECT_TRUE(std::regex_search(all, std::regex(core::text("\nprologue.weight_grad;.*", block)))) << block;
  EXPECT_TRUE(std::regex_search(all, std::regex("\ngram_products;.*pointwise Gram")));
  if (!std::regex_search(platform.description(), std::regex("sm_90(?!.*MAX_ARCH)"))) return;
  for (const char* pin : {"wgmma halo",
                          "in strips",
                          "one-launch norm",
                          R"(prologue\+conv_forward\+stats; tiled)",
                          R"(conv_forward\+add\+stats; tiled)",
                          R"(conv_forward; wgmma stem)",
                          "sliced conv.*; wgmma halo",
                          "sliced conv.*; tiled",
                          "sliced weight.*; tiled",
                          "sliced weight.*; wgmma halo",
                          "sliced data.*; paired",
                          R"(>finalize; wgmma stem)",
                          R"(\(bn_apply\)>weight_grad; wgmma stem)",
                          R"(\(max_pool_grad.*; wgmma stem)",
                          R"(pivot\)>conv.*; paired convolutions)",
                          R"(pivot\)>conv.*; tiled convolution)",
                          R"(pivot\)>data_grad.*; tiled convolution)",
                          R"(pivot\)>gram_products; tiled products)",
                          R"(\(excite_grad\+bn_apply\)>data_grad\+bn_sums.*; paired gradients)",
                          R"(bn_apply>weight_grad; tiled products)",
                          R"(\(bn_apply\)>data_grad.*; paired gradients)",
                          R"(bn_apply>data_grad\S*pivot\)>products; paired gradients)"})
    EXPECT_TRUE(std::regex_search(all, std::regex(pin))) << pin;
}

TEST_P(NativeOps, WithNarrowConvolutions) {
  expect_conformance(specs_of_narrow_convolutions(dtype()), false);
}

TEST_P(Ops, WithGeneralConvolutions) {
  std::vector<std::string> specs;
  for (const char* shape :
       {"c=8 k=16 r=1", "c=8 k=16 r=3 pad=1 tf32=0", "c=1 k=16 r=3 pad=1", "c=3 k=16 r=7 stride=2 pad=3",
        "c=16 k=32 r=3 pad=1 groups=4 stride=2", "c=8 k=8 r=3 pad=1 groups=8", "c=8 k=8 r=3 pad=2 dilation=2",
        "c=8 k=8 r=1 s=7 pad=0,3", "c=8 k=8 r=3 stride=2 pad=0,1,2,0"}) {
    specs.push_back(core::text("convbn n=2 h=11 w=10 mode=frozen dtype=", to_string(dtype()), " ", shape));
  }
  expect_conformance(specs, true);
}

TEST_P(Ops, WithStems) {
  std::vector<std::string> specs;
  for (const char* shape :
       {"n=2 h=64 w=96 c=3 k=64 r=7 stride=2 pad=3", "n=1 h=7 w=1333 c=3 k=64 r=7 stride=2 pad=3",
        "n=3 h=32 w=32 c=3 k=64 r=3 pad=1", "n=3 h=28 w=28 c=1 k=64 r=3 pad=1",
        "n=4300 h=2 w=3 c=3 k=8 r=7 stride=2 pad=3", "n=3 h=19 w=21 c=4 k=72 r=5 s=7 pad=0,1,3,2"}) {
    specs.push_back(
        core::text("convbn act=relu dtype=", to_string(dtype()), " ", shape, "; maxpool r=3 stride=2 pad=1"));
  }
  specs.push_back(core::text("convbn n=1 h=37 w=35 c=3 k=64 r=7 stride=2 pad=3 act=relu mode=eval dtype=",
                             to_string(dtype())));
  expect_conformance(specs, true);
}

// The backend, the stride and the dilation.
class StridesAndDilations : public ::testing::TestWithParam<std::tuple<std::string, int, int>> {};

// Tuning runs every candidate, so one that ends the CUDA context throws here.
TEST_P(StridesAndDilations, CrashNoEngine) {
  TWINFUSE_NEED_GPU();
  const auto& [api, stride, dilation] = GetParam();
  const auto platform = compat::open_platform(BackendChoice::kAuto, -1);
  const ContextOptions options{.cache_directory = ""};
  compat::Selector selector(platform, options);
  compat::Selector::Session session(selector);
  const bool before_9_19 = std::regex_search(platform.description(), std::regex(R"(cuDNN 9\.(1[0-8]|\d)\.)")),
             withheld = before_9_19 && stride == 4 && dilation % 2 == 0;
  for (const char* type : {"f16", "bf16", "f32"}) {
    const std::string spec = core::text("bottleneck n=8 c=64 h=28 w=28 width=64 stride=", stride,
                                        " dilation=", dilation, " dtype=", type);
    for (const core::Op& op : ops_of({spec})) {
      if (!op.is_convolution() || (op.shape.r == 1 && (op.shape.stride_h == 1 || dilation > 1))) continue;
      SCOPED_TRACE(core::describe(op));
      const compat::ChoicePtr choice = session.resolve(op, {.own = api, .tune = true});
      for (const CandidateReport& each : choice->all_rejected())
        EXPECT_FALSE(each.backend == compat::kHelper && each.verdict == Verdict::kWrong) << story(*choice);
      if (!withheld || op.kind != core::OpKind::kDataGrad) {
        EXPECT_TRUE(choice->kernel_of(api)) << story(*choice);
        continue;
      }
      EXPECT_TRUE(choice->found()) << story(*choice);
      for (const compat::KernelPtr& kernel : choice->kernels())
        EXPECT_TRUE(!kernel->op.is_convolution() || kernel->backend == compat::kHelper) << kernel->name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, StridesAndDilations,
                         ::testing::Combine(::testing::Values("legacy", "graph", "native"),
                                            ::testing::Range(1, 5), ::testing::Range(1, 5)),
                         [](const auto& each) {
                           return core::text(std::get<0>(each.param), "_", std::get<1>(each.param), "_",
                                             std::get<2>(each.param));
                         });

INSTANTIATE_TEST_SUITE_P(On, Ops,
                         ::testing::Combine(::testing::Values("reference", "native", "legacy", "graph"),
                                            kEveryType),
                         name_of);

}  // namespace
}  // namespace twinfuse::test
