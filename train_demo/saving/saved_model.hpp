// Checkpoints and weights in safetensors.
#pragma once

#include <filesystem>
#include <optional>

#include "train_demo/options.hpp"
#include "train_demo/parameters.hpp"

namespace train {

// All that a run needs to go on, besides its tensors. The step and the seed give the position in the data.
struct Progress {
  FlagValues flags = {};
  std::int64_t images_per_step = 0;  // Over all ranks.
  std::uint64_t data_fingerprint = 0;
  StepState state = {};  // Its loss scale is zero unless the run is in f16.
};

struct SavedModel {
  // Without `progress`, the image size, normalization and class names are ImageNet's habits and numbers.
  Architecture architecture = {};
  Tensors tensors = {};
  std::optional<Progress> progress = std::nullopt;  // Only in our own files.
  std::vector<std::string> unused = {};  // Of another library's file: the tensors of a head that is not ours.

  bool has_momentum() const { return tensors.contains(kMomentumPrefix + "fc.weight"); }
};

// Takes our own files, and torchvision's and timm's ResNets with or without their head.
SavedModel read_saved_model(const std::filesystem::path& path);
// Atomic.
void write_saved_model(const std::filesystem::path& path, const Architecture& architecture, Tensors tensors,
                       const Progress& progress);

void remove_momentum(Tensors& tensors);
// The name of a tensor with a NaN or an infinity; empty if there is none.
std::string first_non_finite(const Tensors& tensors);

}  // namespace train
