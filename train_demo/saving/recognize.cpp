#include "train_demo/saving/recognize.hpp"

#include <algorithm>

#include "train_demo/data/images.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr int kImageNetSide = 224;

std::string shape_text(const twinfuse::Shape& shape) {
  std::string sizes;
  for (const std::int64_t size : shape) sizes += text(sizes.empty() ? "" : ", ", size);
  return text("[", sizes, "]");
}

// Clauses, one for each tensor that is missing, wrong or left over.
std::vector<std::string> misfits(const Tensors& tensors, const Architecture& architecture) {
  const bool headless = architecture.classes.empty();
  const int classes = std::max(1, static_cast<int>(architecture.classes.size()));
  const bool momentum = std::ranges::any_of(
      tensors, [](const auto& entry) { return entry.first.starts_with(kMomentumPrefix); });
  std::map<std::string, twinfuse::Shape> wanted;
  for (const twinfuse::ParameterInfo& info :
       build_network(architecture.model, architecture.image, classes, architecture.stem).parameters()) {
    if (headless && info.name.starts_with("fc.")) continue;
    wanted[info.name] = info.shape;
    if (momentum && info.trainable()) wanted[kMomentumPrefix + info.name] = info.shape;
  }

  std::vector<std::string> clauses;
  for (const auto& [name, tensor] : tensors) {
    const auto found = wanted.find(name);
    if (found == wanted.end()) {
      clauses.push_back(text("has no ", printable(name)));
    } else if (tensor.shape != found->second) {
      clauses.push_back(
          text("has ", name, " as ", shape_text(found->second), ", not ", shape_text(tensor.shape)));
    } else if (tensor.dtype > twinfuse::DType::kF64) {
      clauses.push_back(text("has ", name, " in a floating type, not ", to_string(tensor.dtype)));
    }
  }
  for (const auto& [name, shape] : wanted) {
    if (!tensors.contains(name)) clauses.push_back(text("also has ", name));
  }
  return clauses;
}

}  // namespace

Architecture recognize(const Tensors& tensors, const std::string& file) {
  const auto shape_of = [&](const char* name) {
    return tensors.contains(name) ? tensors.at(name).shape : twinfuse::Shape();
  };
  const bool is_d = tensors.contains("conv1.0.weight");  // Its weights do not tell its stem's stride.
  const twinfuse::Shape stem = shape_of(is_d ? "conv1.0.weight" : "conv1.weight"),
                        head = shape_of("fc.weight");
  if (stem.size() != 4 || (stem[1] != 1 && stem[1] != 3)) {
    refuse(file, " is not a ResNet with torchvision's names: it has no conv1.weight for 1 or 3 channels.");
  }
  const auto channels = static_cast<int>(stem[1]);
  Architecture architecture{.stem = stem[2] == 3 && !is_d ? Stem::kSmall : Stem::kLarge,
                            .image = {kImageNetSide, kImageNetSide, channels},
                            .normalization = imagenet_normalization(channels)};
  const std::int64_t classes = head.empty() ? 0 : head[0];
  if (classes > kMaxClassCount)
    refuse(file, " has ", classes, " classes, but the limit is ", kMaxClassCount, ".");
  for (std::int64_t label = 0; label < classes; ++label) architecture.classes.push_back(text(label));

  std::vector<std::string> fewest;
  std::string_view nearest;
  for (const Model& model : kModels) {
    architecture.model = model;
    std::vector<std::string> clauses = misfits(tensors, architecture);
    if (clauses.empty()) return architecture;
    if (fewest.empty() || clauses.size() < fewest.size()) {
      fewest = std::move(clauses);
      nearest = model.name;
    }
  }
  refuse(file, " fits none of the trainer's models. The nearest, ", nearest, ", ", fewest.front(), ".");
}

}  // namespace train
