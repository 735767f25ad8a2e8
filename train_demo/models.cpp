#include "train_demo/models.hpp"

#include <algorithm>
#include <string>

#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr int kLargestSmallImage = 64;
constexpr int kBottleneckExpansion = 4;

}  // namespace

const Model& find_model(std::string_view name) {
  std::string names;
  for (const Model& model : kModels) {
    if (model.name == name) return model;
    names += text(names.empty() ? "" : &model == &kModels.back() ? " or " : ", ", model.name);
  }
  refuse("The model '", name, "' is unknown; use ", names, ".");
}

Stem usual_stem(const ImageShape& image) {
  return std::max(image.height, image.width) <= kLargestSmallImage ? Stem::kSmall : Stem::kLarge;
}

twinfuse::Sequential build_network(const Model& model, const ImageShape& image, int classes,
                                   std::optional<Stem> stem) {
  const bool small = stem.value_or(usual_stem(image)) == Stem::kSmall;
  twinfuse::Sequential network;
  network.add("", twinfuse::ConvBn({.in_channels = image.channels,
                                    .out_channels = model.width,
                                    .kernel = small ? 3 : 7,
                                    .stride = small ? 1 : 2,
                                    .padding = small ? 1 : 3,
                                    .activation = twinfuse::Activation::kRelu,
                                    .conv_name = "conv1",
                                    .bn_name = "bn1"}));
  if (!small) network.add("maxpool", twinfuse::MaxPool({.kernel = 3, .stride = 2, .padding = 1}));

  std::int64_t channels = model.width;
  for (std::size_t stage = 0; stage < model.depths.size() && model.depths[stage] > 0; ++stage) {
    const std::int64_t width = std::int64_t{model.width} << stage;
    twinfuse::Sequential blocks;
    for (int block = 0; block < model.depths[stage]; ++block) {
      const int stride = stage > 0 && block == 0 ? 2 : 1;
      if (model.block == Model::Block::kBasic) {
        blocks.add(twinfuse::BasicBlock({.in_channels = channels, .out_channels = width, .stride = stride}));
        channels = width;
      } else {
        blocks.add(twinfuse::Bottleneck({.in_channels = channels, .width = width, .stride = stride}));
        channels = kBottleneckExpansion * width;
      }
    }
    network.add(text("layer", stage + 1), blocks);
  }

  network.add("avgpool", twinfuse::GlobalAvgPool());
  network.add("fc", twinfuse::Linear({.in_features = channels, .out_features = classes}));
  return network;
}

}  // namespace train
