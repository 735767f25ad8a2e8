#include "train_demo/models.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "train_demo/errors.hpp"
#include "twinfuse/network.hpp"

namespace train {
namespace {

constexpr int kLargestSmallImage = 64;
constexpr int kBottleneckExpansion = 4;

twinfuse::Sequential stem_of(const Model& model, int channels, bool small) {
  twinfuse::Sequential stem;
  const auto add = [&](int out, int kernel, int stride, const char* conv, const char* bn) {
    stem.add("", twinfuse::ConvBn({.in_channels = std::exchange(channels, out),
                                   .out_channels = out,
                                   .kernel = kernel,
                                   .stride = stride,
                                   .padding = kernel / 2,
                                   .activation = twinfuse::Activation::kRelu,
                                   .conv_name = conv,
                                   .bn_name = bn}));
  };
  if (model.is_d) {
    add(model.width / 2, 3, small ? 1 : 2, "conv1.0", "conv1.1");
    add(model.width / 2, 3, 1, "conv1.3", "conv1.4");
    add(model.width, 3, 1, "conv1.6", "bn1");
  } else {
    add(model.width, small ? 3 : 7, small ? 1 : 2, "conv1", "bn1");
  }
  if (!small) stem.add("maxpool", twinfuse::MaxPool({.kernel = 3, .stride = 2, .padding = 1}));
  return stem;
}

// The first block of a stage in ResNet-D.
twinfuse::Network pooling_bottleneck(std::int64_t channels, std::int64_t width, int stride) {
  twinfuse::Network block(channels);
  const auto relu = [&](auto value) { return block.activation(value, twinfuse::Activation::kRelu); };
  const std::int64_t out = kBottleneckExpansion * width;
  auto value = relu(block.batch_norm("bn1", block.conv("conv1", block.x(), {width})));
  value = relu(block.batch_norm("bn2", block.conv("conv2", value, {width, 3, stride, 1})));
  value = block.batch_norm("bn3", block.conv("conv3", value, {out}));
  const auto pooled =
      stride > 1 ? block.avg_pool(block.x(), {.ceil_mode = true, .count_include_pad = false}) : block.x();
  relu(block.add(value, block.batch_norm("downsample.2", block.conv("downsample.1", pooled, {out}))));
  return block;
}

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
  network.add("", stem_of(model, image.channels, small));

  std::int64_t channels = model.width;
  for (std::size_t stage = 0; stage < model.depths.size() && model.depths[stage] > 0; ++stage) {
    const std::int64_t width = std::int64_t{model.width} << stage;
    twinfuse::Sequential blocks;
    for (int block = 0; block < model.depths[stage]; ++block) {
      const int stride = stage > 0 && block == 0 ? 2 : 1;
      if (model.block == Model::Block::kBasic) {
        blocks.add(twinfuse::BasicBlock({.in_channels = channels, .out_channels = width, .stride = stride}));
        channels = width;
      } else if (model.is_d && block == 0) {
        blocks.add(pooling_bottleneck(std::exchange(channels, kBottleneckExpansion * width), width, stride));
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
