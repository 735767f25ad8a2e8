#include <gmock/gmock.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "base/numeric.hpp"
#include "properties/random_spec.hpp"
#include "properties/seed_check.hpp"
#include "support/gpu.hpp"
#include "twinfuse/spec.hpp"

namespace twinfuse::test {
namespace {

using ::testing::HasSubstr;

constexpr int kCpuSeeds = 160, kGpuSeeds = 40, kSeedsInATest = 20;

// What one member's text shows, both alone and after the member's kind.
void add_member_features(const std::string& member, std::set<std::string>& features) {
  std::istringstream words(member);
  std::string kind;
  words >> kind;
  const auto add = [&](const std::string& feature) { features.insert({feature, kind + " " + feature}); };
  features.insert(kind);
  std::map<std::string, std::string> keys;
  for (std::string word; words >> word;) {
    const std::string key = word.substr(0, word.find('='));
    keys[key] = word.substr(key.size() + 1);
    add(key);
    add(word);
    if (word.find(',') != std::string::npos) add(key + " list");
  }
  const auto number = [&](const std::string& key) { return keys.contains(key) ? std::stoi(keys[key]) : 0; };
  if (number("groups") > 1 && number("c") > 0) add(number("groups") == number("c") ? "depthwise" : "grouped");
  if (number("c") > 1000) add("wide");
  if (number("stride") > 1) add("strided");
  if (number("stride") == 2 && number("h") % 2 == 1) add("odd size with stride 2");
  if (std::ranges::count(keys["pad"], ',') == 3) add("unequal padding");
  if (keys["dtype"] == "f32") add(keys.contains("tf32") ? "f32 without tf32" : "f32 with tf32");
}

std::set<std::string> features_of_first(int seeds) {
  std::set<std::string> features;
  for (int seed = 0; seed < seeds; ++seed) {
    const std::string spec = random_spec(seed);
    if (spec.find(';') != std::string::npos) features.insert("sequence");
    std::istringstream members(spec);
    for (std::string member; std::getline(members, member, ';');) add_member_features(member, features);
  }
  return features;
}

const std::vector<std::string> kKinds{"convbn",  "convbias", "batchnorm", "layernorm", "bias",
                                      "maxpool", "avgpool",  "linear",    "basic",     "bottleneck"};

TEST(RandomSpec, TheQuickSetHasEveryFeature) {
  const std::set<std::string> features = features_of_first(kCpuSeeds);
  for (const std::string& kind : kKinds) EXPECT_TRUE(features.contains(kind + " c")) << kind;
  for (const char* feature : {"sequence",
                              "dtype=f16",
                              "dtype=bf16",
                              "f32 with tf32",
                              "f32 without tf32",
                              "mode=train",
                              "mode=frozen",
                              "mode=eval",
                              "c=1",
                              "c=3",
                              "c=5",
                              "c=35",
                              "c=64",
                              "layernorm wide",
                              "depthwise",
                              "grouped",
                              "dilation",
                              "s",
                              "unequal padding",
                              "stride list",
                              "odd size with stride 2",
                              "n=1",
                              "convbn bias=1",
                              "residual=1",
                              "alpha1",
                              "alpha2",
                              "act=relu",
                              "act=none",
                              "eps",
                              "momentum"}) {
    EXPECT_TRUE(features.contains(feature)) << feature;
  }
}

TEST(RandomSpec, ASweepHasEachFeatureOnEachKindThatTakesIt) {
  const std::set<std::string> features = features_of_first(2000);
  const auto expect = [&](const std::vector<std::string>& kinds, const std::vector<std::string>& wanted) {
    for (const std::string& kind : kinds) {
      for (const std::string& each : wanted) {
        const std::string feature = std::string(kind).append(" ").append(each);
        EXPECT_TRUE(features.contains(feature)) << feature;
      }
    }
  };
  expect(kKinds, {"dtype=f16", "dtype=bf16", "f32 with tf32", "f32 without tf32", "c=1", "c=3", "c=5", "c=35",
                  "n=1"});
  expect({"convbn", "convbias", "basic", "bottleneck"}, {"groups", "dilation"});
  expect({"convbn", "convbias", "basic"}, {"depthwise", "grouped"});
  expect({"convbn", "convbias", "basic", "bottleneck", "maxpool"},
         {"s", "unequal padding", "strided", "stride list", "odd size with stride 2"});
  expect({"convbn", "basic", "bottleneck", "batchnorm", "layernorm"},
         {"mode=train", "mode=frozen", "mode=eval", "eps"});
  expect({"convbn", "basic", "bottleneck", "linear"}, {"bias=1"});
  expect({"convbn", "convbias", "batchnorm"}, {"residual=1"});
  expect({"convbn", "convbias", "batchnorm", "bias"}, {"act=relu", "act=none"});
  expect({"basic", "bottleneck"}, {"mode list"});
}

TEST(RandomSpec, IsValidAndHalfAreInReachOfFusions) {
  constexpr int kSeeds = 5000;
  int aligned = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(random_spec(seed));
    const Spec spec = parse_spec(random_spec(seed));
    ASSERT_EQ(to_string(parse_spec(to_string(spec))), to_string(spec));
    aligned += spec.layer.in_channels() % 8 == 0 ? 1 : 0;
  }
  EXPECT_NEAR(aligned, 0.5 * kSeeds, 0.1 * kSeeds);
}

// People pass seeds to each other. Change the digest only along with the generator.
TEST(RandomSpec, IsTheSameWithEveryCompiler) {
  std::uint64_t digest = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    for (const char letter : random_spec(seed)) digest = core::mix(digest + letter);
  }
  EXPECT_EQ(digest, 5023259743302863576ULL);
}

TEST(SeedChecker, CatchesAPlantedFault) {
  const auto trains_a_convolution = [](const std::string& spec) {
    return spec.starts_with("convbn") && spec.find("mode=train") != std::string::npos;
  };
  std::uint64_t seed = 0;
  while (!trains_a_convolution(random_spec(seed))) ++seed;
  const Result result = SeedChecker({.kind = PlantedFault::Kind::kBorderRow})({seed});
  EXPECT_EQ(name_of(result.outcome), "wrong");
  EXPECT_THAT(result.detail, HasSubstr("y: error"));
}

void expect_seeds_to_pass(BackendChoice backend, std::uint64_t first) {
  SeedChecker check;
  for (std::uint64_t seed = first; seed < first + kSeedsInATest; ++seed) {
    const Result result = check({seed, backend});
    EXPECT_EQ(name_of(result.outcome), "passed") << "Seed " << seed << ": " << random_spec(seed) << "\n"
                                                 << result.detail;
  }
}

// The parameter is the first seed.
class RandomSpecsOnCpu : public ::testing::TestWithParam<int> {};
class RandomSpecsOnGpu : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override { TWINFUSE_NEED_GPU(); }
};

TEST_P(RandomSpecsOnCpu, Reference) { expect_seeds_to_pass(BackendChoice::kReference, GetParam()); }
TEST_P(RandomSpecsOnGpu, Legacy) { expect_seeds_to_pass(BackendChoice::kLegacy, GetParam()); }
TEST_P(RandomSpecsOnGpu, Graph) { expect_seeds_to_pass(BackendChoice::kGraph, GetParam()); }
TEST_P(RandomSpecsOnGpu, Auto) { expect_seeds_to_pass(BackendChoice::kAuto, GetParam()); }

INSTANTIATE_TEST_SUITE_P(Quick, RandomSpecsOnCpu, ::testing::Range(0, kCpuSeeds, kSeedsInATest),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Quick, RandomSpecsOnGpu, ::testing::Range(0, kGpuSeeds, kSeedsInATest),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace twinfuse::test
