#include "train_demo/options.hpp"

#include "fixtures.hpp"

namespace train {
namespace {

using Fault = twinfuse::PlantedFault::Kind;

auto parsing(const std::vector<std::string>& arguments) {
  return [arguments] { parse_options(arguments); };
}

TEST(Options, DefaultToTheModelsRecipe) {
  const Options plain = parse_options({});
  EXPECT_EQ(plain.action, Options::Action::kTrain);
  EXPECT_EQ(plain.model.name, "resnet8");
  EXPECT_EQ(plain.recipe.epochs, 1);
  EXPECT_EQ(plain.recipe.batch, 128);
  EXPECT_EQ(plain.recipe.learning_rate, 0.1);
  EXPECT_EQ(plain.context.check_every, 0);
  EXPECT_TRUE(plain.context.tune);
  EXPECT_FALSE(plain.augment);

  const Recipe larger = parse_options({"--model", "resnet18"}).recipe;
  EXPECT_EQ(larger.epochs, 15);
  EXPECT_EQ(larger.batch, 512);
  EXPECT_EQ(larger.learning_rate, 0.2);
}

TEST(Options, OverlapAndDoNotProfileUnlessAsked) {
  const Options plain = parse_options({}),
                asked = parse_options({"--benchmark", "--no-overlap", "--profile"});
  EXPECT_TRUE(plain.overlap && !plain.profile);
  EXPECT_TRUE(!asked.overlap && asked.profile);
}

TEST(Options, TakeEveryTrainingFlag) {
  const Options options = parse_options(
      {"--batch", "32", "--model=resnet50", "--data=some where", "--backend=graph", "--dtype=bf16",
       "--epochs=3", "--lr=5e-2", "--augment", "--seed=18446744073709551615", "--max-steps=7",
       "--check-every=4", "--deterministic", "--json", "--no-tune", "--on-mismatch=ban", "--explain"});
  EXPECT_EQ(options.model.name, "resnet50");
  EXPECT_EQ(options.data, "some where");
  EXPECT_EQ(options.dtype, twinfuse::DType::kBF16);
  EXPECT_EQ(options.recipe.epochs, 3);
  EXPECT_EQ(options.recipe.batch, 32);
  EXPECT_EQ(options.recipe.learning_rate, 0.05);
  EXPECT_EQ(options.seed, ~std::uint64_t{0});
  EXPECT_EQ(options.max_steps, 7);
  EXPECT_EQ(options.context.backend, twinfuse::BackendChoice::kGraph);
  EXPECT_EQ(options.context.check_every, 4);
  EXPECT_EQ(options.context.on_mismatch, twinfuse::OnMismatch::kBan);
  EXPECT_TRUE(options.augment && options.json && options.explain && options.context.deterministic);
  EXPECT_FALSE(options.context.tune);
}

TEST(Options, TakeABenchmark) {
  const Options options = parse_options({"--benchmark", "--image-size=32", "--classes=10"});
  EXPECT_EQ(options.action, Options::Action::kBenchmark);
  EXPECT_EQ(options.image_size, 32);
  EXPECT_EQ(options.classes, 10);
}

TEST(Options, TheLastOfARepeatedFlagCounts) {
  EXPECT_EQ(parse_options({"--epochs=2", "--epochs=5"}).recipe.epochs, 5);
}

TEST(Options, AFaultTurnsCheckingOn) {
  const twinfuse::ContextOptions everywhere = parse_options({"--plant-fault=border-row"}).context;
  EXPECT_EQ(everywhere.fault.kind, Fault::kBorderRow);
  EXPECT_EQ(everywhere.fault.layer, "");
  EXPECT_GT(everywhere.check_every, 0);

  const twinfuse::ContextOptions one =
      parse_options({"--plant-fault=biased-variance:layer2.0", "--check-every=3"}).context;
  EXPECT_EQ(one.fault.kind, Fault::kBiasedVariance);
  EXPECT_EQ(one.fault.layer, "layer2.0");
  EXPECT_EQ(one.check_every, 3);
}

TEST(Options, RefuseBadNumbers) {
  const std::vector<std::string> bad{
      "-1", "0", "99999999999999999999", "2000000000000", "ten", "5x", "nan", "inf", " 5", ""};
  for (const std::string& value : bad) {
    for (const char* flag : {"--epochs", "--batch", "--max-steps", "--lr"}) {
      EXPECT_THAT(parsing({flag, value}), is_refused(flag)) << value;
    }
    for (const char* flag : {"--image-size", "--classes"}) {
      EXPECT_THAT(parsing({"--benchmark", flag, value}), is_refused(flag)) << value;
    }
  }
  EXPECT_THAT(parsing({"--epochs", "1.5"}), is_refused("--epochs", "whole number", "'1.5'"));
  EXPECT_THAT(parsing({"--lr", "1e-60"}), is_refused("--lr"));
  EXPECT_THAT(parsing({"--seed", "-1"}), is_refused("--seed"));
  EXPECT_THAT(parsing({"--check-every", "-1"}), is_refused("--check-every"));
}

TEST(Options, RefuseUnknownWords) {
  EXPECT_THAT(
      parsing({"--model=vgg"}),
      is_refused("'vgg'", "resnet8, resnet18, resnet34, resnet50, resnet50d, resnet101 or resnet152"));
  EXPECT_THAT(parsing({"--backend=metal"}), is_refused("metal"));
  EXPECT_THAT(parsing({"--dtype=f64"}), is_refused("--dtype", "'f64'"));
  EXPECT_THAT(parsing({"--on-mismatch=shrug"}), is_refused("--on-mismatch", "'shrug'"));
  EXPECT_THAT(parsing({"--plant-fault=gremlin"}), is_refused("--plant-fault", "'gremlin'"));
  EXPECT_THAT(parsing({"--plant-fault=border-row:"}), is_refused("--plant-fault"));
}

TEST(Options, RefuseAMalformedLine) {
  EXPECT_THAT(parsing({"--epoch=3"}), is_refused("--epoch"));
  EXPECT_THAT(parsing({"resnet18"}), is_refused("'resnet18'"));
  EXPECT_THAT(parsing({"--augment", "yes"}), is_refused("'yes'"));
  EXPECT_THAT(parsing({"--json=no"}), is_refused("--json"));
  EXPECT_THAT(parsing({"--batch"}), is_refused("--batch"));
  EXPECT_THAT(parsing({"--data", "--json"}), is_refused("--data"));
}

TEST(Options, RefuseFlagsThatDoNotApply) {
  for (const std::string flag : {"--data=x", "--epochs=1", "--lr=1", "--augment", "--max-steps=1",
                                 "--on-mismatch=log", "--plant-fault=border-row"}) {
    EXPECT_THAT(parsing({"--benchmark", flag}), is_refused(flag.substr(0, flag.find('=')), "does not apply"));
  }
  EXPECT_THAT(parsing({"--classes=10"}), is_refused("--classes", "without --benchmark"));
  EXPECT_THAT(parsing({"--resume"}), is_refused("--resume needs --out"));
  EXPECT_THAT(parsing({"--save-every=5"}), is_refused("--save-every", "without --out"));
  EXPECT_THAT(parsing({"--out=x", "--resume", "--overwrite"}), is_refused("--overwrite", "to --resume"));
  EXPECT_THAT(parsing({"--evaluate"}), is_refused("--init FILE or --out DIR"));
  EXPECT_THAT(parsing({"--evaluate", "--out=x", "--epochs=2"}), is_refused("--epochs", "to --evaluate"));
  EXPECT_THAT(parsing({"--evaluate", "--out=x", "--init=y"}), is_refused("--out", "beside --init"));
  EXPECT_THAT(parsing({"--evaluate", "--out=x", "--predict", "a"}), is_refused("--evaluate", "to --predict"));
  EXPECT_THAT(parsing({"--on-mismatch=log"}), is_refused("without --check-every"));
  EXPECT_THAT(parsing({"--replay-dir=x"}), is_refused("--replay-dir", "without --check-every"));
}

}  // namespace
}  // namespace train
