#include "train_demo/models.hpp"

#include <map>

#include "fixtures.hpp"
#include "train_demo/parameters.hpp"

namespace train {
namespace {

using testing::ElementsAre;
using twinfuse::DType;

constexpr ImageShape kImageNet{.height = 224, .width = 224, .channels = 3};

std::int64_t trainable_count(std::string_view model, const ImageShape& image, int classes) {
  std::int64_t count = 0;
  for (const auto& info : build_network(find_model(model), image, classes).parameters()) {
    if (info.trainable()) count += twinfuse::element_count(info.shape);
  }
  return count;
}

std::map<std::string, twinfuse::Shape> shapes(std::string_view model, const ImageShape& image) {
  std::map<std::string, twinfuse::Shape> result;
  for (const auto& info : build_network(find_model(model), image, 10).parameters())
    result[info.name] = info.shape;
  return result;
}

TEST(Models, HaveTorchvisionsParameterCounts) {
  EXPECT_EQ(trainable_count("resnet18", kImageNet, 1000), 11'689'512);
  EXPECT_EQ(trainable_count("resnet34", kImageNet, 1000), 21'797'672);
  EXPECT_EQ(trainable_count("resnet50", kImageNet, 1000), 25'557'032);
}

TEST(Models, Resnet8HasThreeStagesOfOneBlock) {
  // The stem, the stages and the classifier.
  EXPECT_EQ(trainable_count("resnet8", {.height = 28, .width = 28}, 10), 176 + 4672 + 14528 + 57728 + 650);
}

TEST(Models, HaveTorchvisionsNames) {
  auto resnet50 = shapes("resnet50", kImageNet);
  EXPECT_THAT(resnet50["conv1.weight"], ElementsAre(64, 3, 7, 7));
  EXPECT_THAT(resnet50["bn1.running_var"], ElementsAre(64));
  EXPECT_THAT(resnet50["layer1.0.downsample.0.weight"], ElementsAre(256, 64, 1, 1));
  EXPECT_THAT(resnet50["layer3.5.conv2.weight"], ElementsAre(256, 256, 3, 3));
  EXPECT_THAT(resnet50["fc.weight"], ElementsAre(10, 2048));
}

TEST(Models, UseTheSmallStemUpTo64Pixels) {
  EXPECT_THAT(shapes("resnet8", {.height = 64, .width = 64})["conv1.weight"], ElementsAre(16, 1, 3, 3));
  EXPECT_THAT(shapes("resnet8", {.height = 64, .width = 65})["conv1.weight"], ElementsAre(16, 1, 7, 7));
}

TEST(Parameters, AreAlignedInitializedAndInTheTypesThatAPlanUses) {
  const Device device({.backend = twinfuse::BackendChoice::kReference});
  const twinfuse::Sequential network = build_network(find_model("resnet8"), {.height = 8, .width = 8}, 3);
  const auto infos = network.parameters();
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    const Parameters parameters(device, network, dtype, {.seed = 5});
    ASSERT_EQ(parameters.values().size(), infos.size());
    ASSERT_EQ(parameters.gradients().size(), infos.size());
    for (std::size_t i = 0; i < infos.size(); ++i) {
      SCOPED_TRACE(infos[i].name);
      const twinfuse::TensorView& value = parameters.values()[i];
      const twinfuse::TensorView& gradient = parameters.gradients()[i];
      EXPECT_EQ(value.dtype, infos[i].follows_activations() ? dtype : DType::kF32);
      EXPECT_EQ(gradient.dtype, value.dtype);
      EXPECT_EQ(gradient.data != nullptr, infos[i].trainable());
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(value.data) % 256, 0);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(gradient.data) % 256, 0);
      const std::vector<float> initial = infos[i].initial_values(5);
      EXPECT_EQ(download(device, value.data, value.dtype, initial.size()), rounded(initial, value.dtype));
    }
  }
}

TEST(Parameters, ScaleOnlyTheLastNormOfEachBlock) {
  const Device device({.backend = twinfuse::BackendChoice::kReference});
  const auto halved = [&](Model::Block block, bool as_the_model_says) {
    const Model model{.name = "tiny", .block = block, .width = 2, .depths = {1, 1}, .last_gamma = 0.5F};
    const twinfuse::Sequential network = build_network(model, {.height = 8, .width = 8}, 3);
    const auto infos = network.parameters();
    const Parameters parameters(device, network, DType::kF32, {.model = as_the_model_says ? model : Model{}});
    std::vector<std::string> names;
    for (std::size_t i = 0; i < infos.size(); ++i) {
      const std::size_t count = twinfuse::element_count(infos[i].shape);
      const auto values = download(device, parameters.values()[i].data, DType::kF32, count);
      if (values == std::vector<float>(count, 0.5F)) names.push_back(infos[i].name);
    }
    return names;
  };
  EXPECT_THAT(halved(Model::Block::kBasic, true), ElementsAre("layer1.0.bn2.weight", "layer2.0.bn2.weight"));
  EXPECT_THAT(halved(Model::Block::kBottleneck, true),
              ElementsAre("layer1.0.bn3.weight", "layer2.0.bn3.weight"));
  EXPECT_THAT(halved(Model::Block::kBasic, false), ElementsAre());
}

}  // namespace
}  // namespace train
