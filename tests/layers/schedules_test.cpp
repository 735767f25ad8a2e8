// Every choice of forms and fusions gives the plain one's results.
#include <gmock/gmock.h>

#include "layers/gradient_checks.hpp"
#include "network/shapes.hpp"
#include "support/op_catalogue.hpp"

namespace twinfuse::test {
namespace {

// With each subset of the fusions within members, or of those across. Returns the most that were offered.
int expect_fusions_to_change_nothing(const Spec& spec, const layers::Settings& settings,
                                     const std::vector<layers::Forms>& forms, bool across) {
  const core::Network& network = spec.layer.network();
  const Shape input = core::input_shape(network, spec.input);
  const auto right =
      run_in_f64(spec, layers::lower(network, input, settings, layers::plain_forms(network, settings)));
  int most = 0;
  for (unsigned apart = 0; apart < 1U << most; ++apart) {
    layers::Lowered lowered = layers::lower(network, input, settings, forms);
    int asked = 0;
    layers::fuse(lowered, across ? layers::Reach::kAll : layers::Reach::kNone,
                 [&](const layers::Fusion& fusion) {
                   return fusion.crosses == across && ((apart >> asked++) & 1U) == 0;
                 });
    most = std::max(most, asked);
    for (const auto& [name, values] : run_in_f64(spec, lowered)) {
      EXPECT_FALSE(values.empty()) << name;
      EXPECT_THAT(values, testing::Pointwise(testing::DoubleNear(1e-9), right.at(name)))
          << name << ", " << apart;
    }
  }
  return most;
}

void expect_all_schedules_to_agree(const std::string& text) {
  SCOPED_TRACE(text);
  const Spec spec = parse_spec(text);
  const core::Network& network = spec.layer.network();
  for (const bool mixed : {true, false}) {
    const layers::Settings settings{
        .dtype = spec.input.dtype, .backward = core::has_backward(network), .mixed = mixed};
    std::vector<layers::Forms> all = layers::plain_forms(network, settings);
    for (std::size_t knob = 0; knob < all.at(0).knob_count(); ++knob) {
      for (const layers::Forms& from : std::vector(all)) {
        for (const layers::Forms& variant : from.variants(knob)) all.push_back(variant);
      }
    }
    EXPECT_GT(all.size(), 1U);
    for (const layers::Forms& forms : all) {
      SCOPED_TRACE(forms.describe(network, network.blocks().front()));
      expect_fusions_to_change_nothing(spec, settings, {forms}, false);
    }
  }
}

TEST(Schedules, AllGiveThePlainOnesResults) {
  for (const char* spec :
       {"convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1 act=relu residual=1 bias=1 dtype=f16",
        "convbn n=2 c=2 h=4 w=3 k=3 r=3 pad=1 act=relu residual=1 bias=1 mode=frozen dtype=f16",
        "batchnorm n=2 c=3 h=3 w=2 act=relu dtype=f16", "batchnorm n=2 c=3 h=3 w=2 residual=1 dtype=bf16",
        "basic n=2 c=2 h=4 w=3 dtype=f16", "basic n=2 c=2 h=5 w=4 k=3 stride=2 bias=1 dtype=f16",
        "basic n=2 c=2 h=4 w=3 k=3 mode=frozen bias=1", "basic n=2 c=2 h=4 w=3 k=3 mode=eval dtype=f16",
        "basic n=2 c=2 h=4 w=3 k=3 mode=train,train,frozen dtype=f16",
        "basic n=2 c=2 h=4 w=3 k=3 mode=frozen,frozen,train dtype=f16",
        "bottleneck n=2 c=2 h=5 w=4 width=4 k=3 stride=2 groups=2",
        "bottleneck n=2 c=2 h=3 w=2 width=2 k=3 bias=1 dtype=bf16",
        "bottleneck n=2 c=3 h=3 w=2 width=2 k=3 dtype=bf16"}) {
    expect_all_schedules_to_agree(spec);
  }
}

int expect_crossings_to_change_nothing(const std::string& text, bool gram) {
  SCOPED_TRACE(text);
  const Spec spec = parse_spec(text);
  const layers::Settings settings{.dtype = spec.input.dtype, .mixed = true};
  return expect_fusions_to_change_nothing(
      spec, settings, (gram ? gram_forms : layers::plain_forms)(spec.layer.network(), settings), true);
}

TEST(Schedules, FusionsAcrossMembersChangeNoResult) {
  const std::string stem = "convbn n=2 c=1 h=9 w=8 k=3 r=3 pad=1 act=relu dtype=f16";
  const std::string bottlenecks =
      "; bottleneck width=2 k=4; bottleneck width=2 k=4; bottleneck width=2 k=5 stride=2";
  EXPECT_EQ(expect_crossings_to_change_nothing(stem + "; basic; basic k=4 stride=2; basic", false), 3);
  EXPECT_EQ(expect_crossings_to_change_nothing(stem + "; maxpool r=3 stride=2 pad=1" + bottlenecks, false),
            4);
  // The first block's projection gives its sums in a fusion of their own.
  EXPECT_EQ(expect_crossings_to_change_nothing(stem + "; maxpool r=3 stride=2 pad=1" + bottlenecks, true), 5);
  EXPECT_EQ(
      expect_crossings_to_change_nothing(
          "bottleneck n=2 c=3 h=3 w=2 width=2 k=3 dtype=f16; bottleneck width=2 k=3; bottleneck width=2 k=3",
          true),
      2);
}

}  // namespace
}  // namespace twinfuse::test
