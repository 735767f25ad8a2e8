// Number formats, the comparator, decompositions and op descriptions.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "conformance/backends.hpp"
#include "ops/decompose.hpp"
#include "ops/options.hpp"
#include "support/op_catalogue.hpp"
#include "support/op_run.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse::test {
namespace {

using core::Op;
using core::Port;

TEST(Numeric, F16AtTheEdges) {
  EXPECT_EQ(core::from_f16(0x3c00), 1);
  EXPECT_EQ(core::from_f16(0x7bff), 65504);
  EXPECT_EQ(core::from_f16(0x0400), 0x1p-14F);
  EXPECT_EQ(core::from_f16(0x8001), -0x1p-24F);
  EXPECT_EQ(core::from_f16(0xfc00), -INFINITY);
  EXPECT_EQ(core::to_f16(std::nextafter(65520.0F, 0.0F)), 0x7bff);
  EXPECT_EQ(core::to_f16(65520), 0x7c00);
  EXPECT_EQ(core::to_f16(-1e30F), 0xfc00);
  EXPECT_EQ(core::to_f16(-1e-30F), 0x8000);
}

TEST(Numeric, Bf16AtTheEdges) {
  EXPECT_EQ(core::from_bf16(0x3f80), 1);
  EXPECT_EQ(core::from_bf16(0x7f7f), 0x1.fep127F);
  EXPECT_EQ(core::from_bf16(0x0001), 0x1p-133F);
  EXPECT_EQ(core::to_bf16(std::nextafter(0x1.ffp127F, 0.0F)), 0x7f7f);
  EXPECT_EQ(core::to_bf16(0x1.ffp127F), 0x7f80);
  EXPECT_EQ(core::to_bf16(-INFINITY), 0xff80);
}

void expect_nearest_even(float (*widen)(std::uint16_t), std::uint16_t (*narrow)(float), int infinity) {
  for (int bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(bits), high = widen(bits + 1), middle = low + (high - low) / 2;
    ASSERT_LT(low, high);
    ASSERT_EQ(narrow(low), bits);
    ASSERT_EQ(narrow(-low), bits | 0x8000);
    ASSERT_EQ(narrow(std::nextafter(middle, low)), bits);
    ASSERT_EQ(narrow(middle), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, high)), bits + 1);
  }
  // A payload in the bits that are dropped must not make an Inf, nor one in all bits carry into a zero.
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(widen(narrow(core::bits_as<float>(nan)))));
  }
}

TEST(Numeric, EveryValueRoundsToTheNearestAndTiesToEven) {
  expect_nearest_even(core::from_f16, core::to_f16, 0x7c00);
  expect_nearest_even(core::from_bf16, core::to_bf16, 0x7f80);
}

class EveryOp : public testing::TestWithParam<DType> {
 protected:
  static std::vector<Op> ops() { return every_op(8, GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(Types, EveryOp, kEveryType,
                         [](const auto& type) { return std::string(to_string(type.param)); });

// One output of a right run, to be spoiled.
struct Output {
  void* data;
  DType dtype;
  std::int64_t count;
  core::Slice slice = {};
  std::int64_t channels = 1;

  double at(std::int64_t i) const { return core::load(data, dtype, slice.place(i, channels)); }
  void set(std::int64_t i, double value) const { core::store(data, dtype, slice.place(i, channels), value); }
  std::int64_t largest() const {
    std::int64_t best = 0;
    for (std::int64_t i = 0; i < count; ++i) best = std::abs(at(i)) > std::abs(at(best)) ? i : best;
    return best;
  }
};

void expect_caught(OpRun& run, const char* error, const std::function<void()>& plant) {
  run.run_on_oracle();
  plant();
  EXPECT_TRUE(run.compare_with_definition().failed()) << error << " passed against the definition";
  EXPECT_TRUE(run.compare_with_oracle().failed()) << error << " passed against a second run";
}

void expect_errors_caught(OpRun& run, const core::PortInfo& info) {
  SCOPED_TRACE(core::name(info.port));
  const core::Problem& problem = run.problem();
  const Op& op = problem.op;
  const Output out{problem.out[info.port], info.dtype, element_count(info.shape), info.slice,
                   info.shape.back()};
  if (info.port == Port::kMask) {
    return expect_caught(run, "One bit", [&] {
      const std::int64_t rows = core::summed_rows(op), c = core::summed_channels(op);
      const std::int64_t i = Output{problem.out[Port::kY], op.dtype, rows * c, op.slices.y, c}.largest();
      const std::int64_t bit = core::mask_position(op.gate(), rows, c, i / c, i % c);
      static_cast<std::uint8_t*>(out.data)[bit / 8] ^= 1U << (bit % 8);
    });
  }
  if (info.port == Port::kArgmax) {
    return expect_caught(run, "One index", [&] {
      const std::int64_t i =
          op.prologue.affine ? Output{problem.out[Port::kY], op.dtype, out.count}.largest() : 0;
      out.set(i, out.at(i) + 1);
    });
  }

  run.run_on_oracle();
  const std::int64_t largest = out.largest();
  const double right = out.at(largest);
  expect_caught(run, "One element", [&] { out.set(largest, right == 0 ? 1e-3 : 1.25 * right); });
  expect_caught(run, "A NaN", [&] { out.set(out.count - 1, NAN); });
  if (op.epilogue.alpha == 0) return;  // Its output is all zeros, which no scale changes.
  expect_caught(run, "A uniform scale", [&] {
    const double scale = 1 + std::max(32 * problem.unit(), 1e-3);
    for (std::int64_t i = 0; i < out.count; ++i) out.set(i, scale * out.at(i));
  });
}

TEST_P(EveryOp, TheComparatorPassesRightResultsAndCatchesPlantedErrors) {
  for (const Op& op : ops()) {
    SCOPED_TRACE(core::describe(op));
    OpRun run(op);
    run.run_on_oracle();
    const compat::Finding right = run.compare_with_definition();
    ASSERT_TRUE(right.judged);
    ASSERT_FALSE(right.failed()) << right.sentence();
    for (const core::PortInfo& info : core::ports(op)) {
      if (info.writes()) expect_errors_caught(run, info);
    }
  }
}

TEST(Comparator, TheNormCatchesWhatNoSingleElementShows) {
  core::Tally rounding, bias;
  for (int i = 0; i < 10000; ++i) {
    rounding.add(i, i == 0 ? 1.009 : 1.002, {1, 0.01}, DType::kF32);
    bias.add(i, 1.005, {1, 0.01}, DType::kF32);
  }
  EXPECT_LE(rounding.share(), 1);
  EXPECT_GT(bias.share(), 1);
}

// The op on the CPU backend, split `depth` times or as far as it goes.
compat::Choice split(const Op& op, const compat::Platform& cpu, int depth) {
  const std::optional<core::Program> program = depth > 0 ? core::decompose(op) : std::nullopt;
  if (!program) {
    const core::Built built = cpu.backends.at(0)->offer(op, false).candidates.at(0).build();
    return {op, std::make_shared<compat::Kernel>(compat::Kernel{op, built.plan})};
  }
  compat::Choice choice{.op = op, .decomposition = *program};
  for (const core::Step& step : program->steps) {
    choice.parts.push_back(std::make_shared<compat::Choice>(split(step.op, cpu, depth - 1)));
  }
  return choice;
}

TEST_P(EveryOp, TheDecompositionEqualsTheFusedOp) {
  const compat::Platform cpu = compat::open_platform(BackendChoice::kReference, -1);
  // A sum over pixels has few results, and only some of them show a rounding too many.
  std::vector<Op> all = ops_of(specs_of_every_node(64, GetParam()));
  std::erase_if(all, [](const Op& op) {
    return op.kind != core::OpKind::kAvgPool && op.kind != core::OpKind::kFactorGrad;
  });
  std::ranges::copy(ops(), std::back_inserter(all));
  int fused = 0;
  for (const Op& op : all) {
    if (!core::decompose(op)) continue;
    ++fused;
    for (const int depth : {1, 9}) {
      OpRun run(op);
      run.run(cpu, split(op, cpu, depth));
      const compat::Finding finding = run.judge();
      EXPECT_TRUE(finding.judged && !finding.failed()) << core::describe(op) << ": " << finding.sentence();
    }
  }
  EXPECT_GT(fused, 20);
}

TEST(Describe, TellsApartOpsThatDifferInOneField) {
  const Op base{.shape = {.n = 2, .h = 9, .w = 9, .c = 4, .k = 4}};
  std::set<std::string> seen{core::describe(base)};
  const auto expect_new = [&](const Op& op) {
    EXPECT_TRUE(seen.insert(core::describe(op)).second) << core::describe(op);
  };
  const auto with = [&](auto field, auto... values) {
    for (const auto& value : {values...}) {
      Op op = base;
      op.*field = value;
      expect_new(op);
    }
  };
  const auto with_sizes = [&](auto... fields) {
    for (const auto field : {fields...}) {
      Op op = base;
      op.shape.*field += 1;
      expect_new(op);
    }
  };
  using G = core::Geometry;
  with_sizes(&G::n, &G::h, &G::w, &G::c, &G::k, &G::groups);
  with_sizes(&G::r, &G::s, &G::stride_h, &G::stride_w, &G::pad_top, &G::pad_bottom, &G::pad_left,
             &G::pad_right, &G::dilation_h, &G::dilation_w);
  using core::Epilogue, core::Prologue, core::Gate, core::Factor;
  with(&Op::tf32, true);
  with(&Op::half_scale, true);
  with(&Op::dtype, DType::kF16, DType::kBF16, DType::kF64);
  with(&Op::mode, Mode::kFrozen, Mode::kEval);
  with(&Op::eps, 0.1, std::nextafter(0.1, 1.0));
  with(&Op::momentum, 0.1, std::nextafter(0.1, 1.0));
  with(&Op::resampling, core::Resampling::kMean, core::Resampling::kBilinear,
       core::Resampling::kBilinearCorners);
  with(&Op::slices, core::Slices{.x = {0, 8}}, core::Slices{.x = {4, 8}}, core::Slices{.y = {4, 8}},
       core::Slices{.y = {4, 16}});
  with(&Op::companion, core::Companion{core::Link::kDy, core::OpKind::kStats},
       core::Companion{core::Link::kDyAndX, core::OpKind::kStats},
       core::Companion{core::Link::kResult, core::OpKind::kStats});
  using core::Attached, core::Made;
  with(&Op::attached, Attached{.bn_apply = Made::kStored}, Attached{.bn_apply = Made::kTransient},
       Attached{.bn_apply = Made::kTransient, .unpools = true},
       Attached{.bn_apply = Made::kTransient, .excited = true}, Attached{.tail = Made::kStored},
       Attached{.tail = Made::kTransient}, Attached{.finalize = true});
  with(&Op::prologue, Prologue{.affine = true}, Prologue{.fork = true}, Prologue{.unpool = true},
       Prologue{.excited = true}, Prologue{.shifted = true});
  with(&Op::epilogue, Epilogue{.bn_sums = true}, Epilogue{.corrected = true}, Epilogue{.spread = 2},
       Epilogue{.relative = true}, Epilogue{.moments = core::Moments::kCentred},
       Epilogue{.moments = core::Moments::kRaw}, Epilogue{.residual = core::Residual::kPlain},
       Epilogue{.residual = core::Residual::kScaled}, Epilogue{.affine = core::Affine::kBias},
       Epilogue{.affine = core::Affine::kScaleBias},
       Epilogue{.factor = Factor::kImage, .activation = core::kRelu},
       Epilogue{.factor = Factor::kImage, .activation = core::kRelu, .activates_first = true});
  for (const double near : {0.0, std::nextafter(1.0, 2.0)})
    with(&Op::epilogue, Epilogue{.alpha = near}, Epilogue{.residual_alpha = near},
         Epilogue{.activation = {Activation::kLeakyRelu, Gate::kNone, near + 0.5}});
  for (const Gate gate : {Gate::kRecompute, Gate::kBits, Gate::kLegacyWords, Gate::kInput})
    with(&Op::epilogue, Epilogue{.activation = core::gated_relu(gate)});
  for (const Factor factor : {Factor::kChannel, Factor::kImage, Factor::kImageChannel, Factor::kElement})
    with(&Op::epilogue, Epilogue{.factor = factor});
  for (int i = 1; i < core::kActivationCount; ++i) {
    const core::ActivationStage stage{static_cast<Activation>(i)};
    with(&Op::epilogue, Epilogue{.activation = stage});
    with(&Op::prologue, core::norm_prologue(stage));
  }
  expect_new({.kind = core::OpKind::kDataGrad, .shape = base.shape, .epilogue = {.accumulate = true}});
  std::set<core::OpKind> kinds;
  for (const Op& op : every_op(8, DType::kF32)) kinds.insert(op.kind);
  kinds.erase(base.kind);
  for (const core::OpKind kind : kinds) with(&Op::kind, kind);
}

TEST(Options, AreUnknownToCudnnUnlessListedForThatKind) {
  using core::Op;
  using core::OpKind;
  EXPECT_TRUE(core::is_known_to_cudnn({.kind = OpKind::kBias, .epilogue = {.activation = core::kRelu}}));
  EXPECT_FALSE(core::is_known_to_cudnn(
      {.kind = OpKind::kTail, .epilogue = {.activation = core::kRelu, .activates_first = true}}));
  EXPECT_FALSE(
      core::is_known_to_cudnn({.kind = OpKind::kWeightGrad, .epilogue = {.activation = core::kRelu}}));
  EXPECT_FALSE(core::is_known_to_cudnn({.kind = OpKind::kTail, .epilogue = {.pivoted = true}}));
  const Op summing{.kind = OpKind::kDataGrad,
                   .epilogue = {.activation = core::gated_relu(core::Gate::kRecompute), .bn_sums = true}};
  EXPECT_TRUE(core::is_known_to_cudnn(summing));
  std::vector<Op> others(4, summing);
  others[0].epilogue.accumulate = others[1].epilogue.corrected = others[2].prologue.affine = true;
  others[3].epilogue.activation.function = Activation::kSilu;
  for (const Op& more : others) EXPECT_FALSE(core::is_known_to_cudnn(more)) << core::describe(more);
}

// After an average pool, a weight gradient's terms share their sign, and f32 partial sums grow large.
TEST(Tolerance, AllowsForLargePartialSumsInF32) {
  const Spec spec = parse_spec(
      "convbn n=4 c=3 h=32 w=32 k=16 r=3 pad=1 act=relu; basic k=32 stride=2; avgpool; linear k=10");
  for (const std::uint64_t seed : {1, 5}) {
    const LayerCheck check =
        check_layer(spec, generate_inputs(spec, seed), {.backends = {BackendChoice::kReference}});
    EXPECT_TRUE(check.passed) << "seed " << seed << "\n" << check;
    EXPECT_GT(check.backends.at(0).ops.comparisons, 0);
  }
}

}  // namespace
}  // namespace twinfuse::test
