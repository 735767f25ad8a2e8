#include "train_demo/saving/metrics.hpp"

#include "program.hpp"
#include "train_demo/saving/chart.hpp"

namespace train {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

using RunMetrics = Program;

TEST_F(RunMetrics, HaveALineForEachPeriodCheckAndEpoch) {
  const Outcome outcome = train({out("run"), "--epochs=2", "--log-every=10", "--check-every=15"});
  std::vector<int> steps, tested, checked;
  double farthest = 0;
  for (const Json& line : metrics("run")) {
    steps.push_back(line["step"]);
    if (line.contains("test_accuracy")) tested.push_back(line["step"]);
    if (line.contains("distance")) checked.push_back(line["step"]);
    farthest = std::max(farthest, line.value("distance", 0.0));
  }
  EXPECT_THAT(steps, ElementsAre(1, 10, 12, 16, 20, 24));
  EXPECT_THAT(tested, ElementsAre(12, 24));
  EXPECT_THAT(checked, ElementsAre(1, 16));
  EXPECT_EQ(farthest, outcome.json()["check"]["pairs"][0]["worst"]);
  EXPECT_EQ(metrics("run").back()["test_accuracy"], outcome.json()["test_accuracy"]);
  EXPECT_EQ(metrics("run").back()["epoch"], 2);
  EXPECT_THAT(runs.read("run/metrics.svg"), AllOf(HasSubstr("Training loss"), Not(HasSubstr("No "))));
}

TEST_F(RunMetrics, ShowTheMismatchThatEndedARun) {
  EXPECT_EQ(train({out("run"), "--plant-fault=border-row"}).status, 1);
  ASSERT_EQ(metrics("run").size(), 1);
  EXPECT_GT(metrics("run")[0]["distance"].get<double>(), 1);
  EXPECT_THAT(runs.read("run/metrics.svg"), Not(HasSubstr("No checks")));
}

TEST_F(RunMetrics, LoseOnlyLaterAndCutLinesOnAResume) {
  const std::string kept = "{\"step\":1,\"loss\":2}\r\n\n{\"step\":2,\"loss\":1}\n";
  for (const std::string lost : {"{\"step\":3,\"loss\":1}\n", "{\"step\":2,\"lo"}) {
    runs.write("metrics.jsonl", kept + lost);
    EXPECT_EQ(MetricsLog(runs.path() / "metrics.jsonl", 2).all().size(), 2);
    EXPECT_EQ(runs.read("metrics.jsonl"), kept);
  }
}

TEST(Chart, PlacesPointsOnRoundAxes) {
  // The plot spans 64 to 688 across, and 172 to 36 upwards.
  const std::vector<Metrics> metrics{{.step = 50, .loss = 2},
                                     {.step = 100, .loss = 0.5, .test_accuracy = 0.9}};
  EXPECT_THAT(draw_chart(metrics), AllOf(HasSubstr(R"(points="376.0,36.0 688.0,138.0")"),
                                         HasSubstr(R"(points="688.0,49.6")"), HasSubstr("No checks")));
}

TEST(Chart, StaysSmallAndFiniteAndKeepsSpikes) {
  std::vector<Metrics> metrics(100'000);
  for (int i = 0; i < std::ssize(metrics); ++i) metrics[i] = {.step = i + 1, .loss = 0.1};
  metrics[49'999].loss = 5;
  metrics[7] = {.step = 8, .loss = NAN, .distance = INFINITY};
  const std::string svg = draw_chart(metrics);
  EXPECT_LT(svg.size(), 30'000);
  EXPECT_THAT(svg, AllOf(HasSubstr("376.0,36.0"), Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
}

}  // namespace
}  // namespace train
