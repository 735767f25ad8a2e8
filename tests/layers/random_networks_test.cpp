// Seeded random graphs of primitives, in arrangements that no layer class builds.
#include <gmock/gmock.h>

#include <random>

#include "base/text.hpp"
#include "compat/lab.hpp"
#include "layers/gradient_checks.hpp"
#include "network/shapes.hpp"

namespace twinfuse::test {
namespace {

using core::Network;
using core::NodeId;

constexpr std::int64_t kChannels = 3;

// Every value has the input's shape, so any two can be added.
class RandomBlock {
 public:
  explicit RandomBlock(std::mt19937& random) : random_(random) {}

  Network build(bool residual) {
    for (int steps = 1 + below(5); steps > 0; --steps) grow(below(3) == 0 ? any_value() : network_.output());
    if (residual) {
      const NodeId last = network_.output();
      add(core::Add{}, {last, network_.add_residual()});
    }
    for (NodeId value = 0; value < network_.output(); ++value) {
      if (core::Topology(network_).uses(value) == 0) sum(network_.output(), value);
    }
    if (below(2) == 0) add(core::Relu{}, {network_.output()});
    return network_;
  }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  NodeId any_value() { return below(network_.output() + 1); }

  NodeId add(const core::Primitive& primitive, std::vector<NodeId> inputs) {
    return network_.add(primitive, core::text("n", network_.output()), std::move(inputs));
  }
  static core::Geometry window(int size) {
    const int pad = size / 2;
    return {.c = kChannels,
            .k = kChannels,
            .r = size,
            .s = size,
            .pad_top = pad,
            .pad_bottom = pad,
            .pad_left = pad,
            .pad_right = pad};
  }
  NodeId conv(NodeId x) {
    const bool bias = below(3) == 0;
    return add(core::Conv{window(below(3) == 0 ? 3 : 1), bias, bias && below(4) == 0 ? -0.5 : 1}, {x});
  }
  NodeId norm(NodeId x) {
    return add(core::BatchNormalize{kChannels, {.mode = below(5) == 0 ? Mode::kFrozen : Mode::kTrain}}, {x});
  }
  NodeId relu(NodeId x) { return add(core::Relu{}, {x}); }
  NodeId sum(NodeId one, NodeId other) {
    if (below(2) == 0) std::swap(one, other);
    return add(core::Add{below(6) == 0 ? 1.5 : 1}, {one, other});
  }

  // Single primitives, and the runs of them that the forms and fusions are for.
  NodeId grow(NodeId x) {
    const NodeId other = any_value();
    switch (below(13)) {
      case 0:
        return conv(x);
      case 1:
        return norm(x);
      case 2:
        return relu(x);
      case 3:
        return sum(x, other);
      case 4:
        return add(core::AddBias{kChannels}, {x});
      case 5:
        return add(core::LayerNormalize{kChannels, {.eps = 0.1}}, {x});
      case 6:
        return add(core::PoolMax{window(3)}, {x});
      case 7:
        return add(core::PoolMax{window(3)}, {relu(norm(x))});
      case 8:
        return conv(relu(norm(x)));
      case 9:
        return relu(norm(conv(x)));
      case 10:
        return sum(norm(conv(x)), other);
      case 11: {
        const NodeId shortcut = norm(below(2) == 0 ? conv(other) : other);
        return relu(sum(norm(conv(relu(norm(x)))), shortcut));
      }
      default:
        return relu(sum(norm(conv(relu(norm(conv(x))))), other));
    }
  }

  std::mt19937& random_;
  Network network_{core::LayerKind::kAvgPool, kChannels};  // The kind only decides what spec text prints.
};

Spec random_network(int seed, DType dtype) {
  std::mt19937 random(seed);
  Network network;
  for (int i = 0; i <= seed % 3; ++i) network.append(core::text(i), RandomBlock(random).build(false));
  if (seed % 6 == 0) network = RandomBlock(random).build(true);
  return {Layer(std::make_shared<Network>(network)), {2, 3, 3, dtype}};
}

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
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    expect_finite_differences(random_network(seed, DType::kF64));
  }
}

TEST(RandomNetworks, GiveThePlainResultsInAnyFormsAndFusions) {
  std::set<core::Form> forms_seen;
  std::set<std::string> rules_seen;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Spec spec = random_network(seed, DType::kF16);
    const Network& network = spec.layer.network();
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
    layers::fuse(lowered, true, [&](const layers::Fusion& fusion) {
      rules_seen.insert(fusion.rule);
      return random() % 4 != 0;
    });
    expect_near(run_in_f64(spec, lowered), run_in_f64(spec, layers::lower(network, input, settings, plain)));
  }
  EXPECT_EQ(forms_seen.size(), 7U);
  EXPECT_EQ(rules_seen.size(), 4U);
}

TEST(RandomNetworks, PassTheCheckAsWholePlans) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Spec spec = random_network(seed, DType::kF64);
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
