#pragma once

#include <array>
#include <cstdint>
#include <string_view>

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

  std::string_view name;
  Block block = Block::kBasic;
  int width = 0;                   // Of the stem and the first stage. Each later stage doubles it.
  std::array<int, 4> depths = {};  // Blocks in each stage.
  Recipe recipe = {};              // What --epochs, --batch and --lr default to.
};

inline constexpr std::array<Model, 4> kModels{{
    {"resnet8", Model::Block::kBasic, 16, {1, 1, 1, 0}, {1, 128, 0.1}},
    {"resnet18", Model::Block::kBasic, 64, {2, 2, 2, 2}, {15, 512, 0.2}},
    {"resnet34", Model::Block::kBasic, 64, {3, 4, 6, 3}, {15, 512, 0.2}},
    {"resnet50", Model::Block::kBottleneck, 64, {3, 4, 6, 3}, {15, 256, 0.1}},
}};

// Refuses a name that is not in kModels.
const Model& find_model(std::string_view name);

// With torchvision's layout and names. Images of up to 64 pixels a side get a 3x3 stem and no max pool.
twinfuse::Sequential build_network(const Model& model, const ImageShape& image, int classes);

}  // namespace train
