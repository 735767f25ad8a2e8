// Seeded random graphs of primitives, in arrangements that no layer class builds.
#include <gmock/gmock.h>

#include <random>

#include "base/text.hpp"
#include "compat/lab.hpp"
#include "layers/gradient_checks.hpp"
#include "network/partition.hpp"
#include "network/shapes.hpp"
#include "support/random_network.hpp"

namespace twinfuse::test {
namespace {

// Every fourth is long enough for several blocks.
Spec seeded_network(int seed, DType dtype) { return random_network(seed, dtype, seed / 4 % 4 == 0 ? 14 : 4); }

// Runs every op, at a speed that makes the search take other forms and fusions for each seed.
Script erratic(int seed) {
  return [seed](const std::string& backend, const core::Op& op) {
    const std::size_t hash = std::hash<std::string>{}(core::text(seed, backend, core::describe(op)));
    return Ways{{.microseconds = static_cast<double>(1 + hash % 100)}};
  };
}

void expect_near(const std::map<std::string, Values>& results, const std::map<std::string, Values>& right) {
  ASSERT_EQ(results.size(), right.size());
  for (const auto& [name, values] : results) {
    const Values& expected = right.at(name);
    ASSERT_FALSE(values.empty()) << name;  // run_in_f64 leaves NaNs out.
    ASSERT_EQ(values.size(), expected.size()) << name;
    for (std::size_t i = 0; i < values.size(); ++i)
      ASSERT_NEAR(values[i], expected[i], 1e-8 * (1 + std::abs(expected[i]))) << name << " at " << i;
  }
}

TEST(RandomNetworks, MatchFiniteDifferences) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Spec spec = random_network(seed, DType::kF64);
    SCOPED_TRACE(to_string(spec));
    expect_finite_differences(spec, 12);
  }
}

TEST(RandomNetworks, GiveThePlainResultsInAnyFormsAndFusions) {
  std::set<core::Form> forms_seen;
  std::set<std::string> rules_seen;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Spec spec = seeded_network(seed, DType::kF16);
    const core::Network network = core::partitioned(spec.layer.network());
    SCOPED_TRACE(to_string(spec));
    const Shape input = core::input_shape(network, spec.input);
    const layers::Settings settings{
        .dtype = DType::kF16, .input_gradient = seed % 5 != 0, .mixed = seed % 4 != 0};
    const std::vector<layers::Forms> plain = layers::plain_forms(network, settings);
    std::mt19937 random(seed);
    std::vector<layers::Forms> forms = plain;
    for (layers::Forms& each : forms) {
      for (std::size_t knob = 0; knob < each.knob_count(); ++knob) {
        std::vector<layers::Forms> options = each.variants(knob);
        options.push_back(each);
        each = options[random() % options.size()];
      }
      for (const core::NodeChoice& choice : each.choices()) forms_seen.insert(choice.form);
    }
    layers::Lowered lowered = layers::lower(network, input, settings, forms);
    layers::fuse(lowered, seed % 8 == 4 ? layers::Reach::kMasks : layers::Reach::kAll,
                 [&](const layers::Fusion& fusion) {
                   rules_seen.insert(fusion.rule);
                   return random() % 4 != 0;
                 });
    expect_near(run_in_f64(spec, lowered), run_in_f64(spec, layers::lower(network, input, settings, plain)));
  }
  EXPECT_EQ(forms_seen.size(), 7U);
  EXPECT_EQ(rules_seen.size(), 31U) << ::testing::PrintToString(rules_seen);
}

TEST(RandomNetworks, ReadBackFromTheirText) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    const Spec spec = seeded_network(seed, DType::kF64), read = parse_spec(to_string(spec));
    SCOPED_TRACE(to_string(spec));
    EXPECT_EQ(to_string(read), to_string(spec));
    const TensorFile inputs = generate_inputs(spec), results = run_layer(reference_context(), read, inputs);
    for (const auto& [name, tensor] : run_layer(reference_context(), spec, inputs).tensors)
      EXPECT_EQ(results.tensors.at(name).bytes, tensor.bytes) << name;
  }
}

// Each op against its definition, and the whole against f64, in forms and fusions that differ from seed to
// seed.
TEST(RandomNetworks, MatchF64InEveryType) {
  constexpr std::array kTypes{DType::kF16, DType::kBF16, DType::kF32};
  for (int seed = 0; seed < 90 && !HasFailure(); ++seed) {
    const Spec spec = random_network(seed, kTypes.at(seed % 3));
    Lab lab(erratic(seed));
    const LayerCheck check = check_layer(spec, generate_inputs(spec, seed),
                                         {.contexts = {lab.context({.on_mismatch = OnMismatch::kLog})}});
    EXPECT_TRUE(check.passed) << "seed " << seed << "\n" << check;
  }
}

TEST(RandomNetworks, PassTheCheckAsWholePlans) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Spec spec = seeded_network(seed, DType::kF64);
    SCOPED_TRACE(to_string(spec));
    Lab lab(erratic(seed));
    const Context context = lab.context({.check_every = 1});
    const Rig rig(context, spec, {.single_backward = seed % 2 == 0}), plain(reference_context(), spec, {});
    rig.forward(true);
    rig.backward(true);
    plain.forward();
    plain.backward();
    expect_near(rig.results(), plain.results());
    EXPECT_EQ(context.check_summary().mismatches, 0);
    if (seed % 4 == 0) expect_subsets_to_agree(context, spec);
  }
}

}  // namespace
}  // namespace twinfuse::test
