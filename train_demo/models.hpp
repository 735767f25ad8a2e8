#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "train_demo/step_math.hpp"
#include "twinfuse/layer.hpp"

namespace train {

struct Recipe {
  std::int64_t epochs = 0;
  int batch = 0;
  double learning_rate = 0;
};

struct Model {
  enum class Block { kBasic, kBottleneck };

  std::string_view name = {};
  Block block = Block::kBasic;
  int width = 0;                   // Of the stem and the first stage. Each later stage doubles it.
  std::array<int, 4> depths = {};  // Blocks in each stage.
  Recipe recipe = {};              // What --epochs, --batch and --lr default to.
  // What the weight of each block's last batch norm starts at. From 1, the loss of the deeper models may
  // explode as the learning rate rises.
  float last_gamma = 1;
  // ResNet-D, under timm's names: a stem of three convolutions, and an average pool in the strided shortcuts.
  bool is_d = false;

  bool is_last_gamma(std::string_view parameter) const {
    return parameter.ends_with(block == Block::kBasic ? ".bn2.weight" : ".bn3.weight");
  }
};

inline constexpr std::array<Model, 7> kModels{{
    {"resnet8", Model::Block::kBasic, 16, {1, 1, 1, 0}, {1, 128, 0.1}},
    {"resnet18", Model::Block::kBasic, 64, {2, 2, 2, 2}, {15, 512, 0.2}, 0.5F},
    {"resnet34", Model::Block::kBasic, 64, {3, 4, 6, 3}, {15, 512, 0.2}, 0.25F},
    {"resnet50", Model::Block::kBottleneck, 64, {3, 4, 6, 3}, {15, 256, 0.1}, 0},
    {"resnet50d", Model::Block::kBottleneck, 64, {3, 4, 6, 3}, {15, 256, 0.1}, 0, true},
    {"resnet101", Model::Block::kBottleneck, 64, {3, 4, 23, 3}, {15, 256, 0.1}, 0},
    {"resnet152", Model::Block::kBottleneck, 64, {3, 8, 36, 3}, {15, 256, 0.1}, 0},
}};

// Refuses a name that is not in kModels.
const Model& find_model(std::string_view name);

enum class Stem {
  kSmall,  // A 3x3 convolution; or ResNet-D's three, with no stride and no pool.
  kLarge,  // torchvision's: a 7x7 convolution with stride 2, and a max pool.
};

// The small one for images of up to 64 pixels a side.
Stem usual_stem(const ImageShape& image);

// With torchvision's layout and names.
twinfuse::Sequential build_network(const Model& model, const ImageShape& image, int classes,
                                   std::optional<Stem> stem = std::nullopt);

// A network, and what its inputs and outputs mean.
struct Architecture {
  Model model = kModels.front();
  Stem stem = Stem::kSmall;
  ImageShape image = {};
  Normalization normalization = {};
  std::vector<std::string> classes = {};

  twinfuse::Sequential network() const {
    return build_network(model, image, static_cast<int>(classes.size()), stem);
  }
};

}  // namespace train
