#include "train_demo/saving/foreign.hpp"

#include <algorithm>
#include <array>
#include <fstream>

#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr std::string_view kConvertPickle =
    "is in PyTorch's own format, or is a zip archive to unpack. To convert it, call "
    "safetensors.torch.save_file(torch.load(OLD), NEW) in Python. A training checkpoint has the weights "
    "under a key, as in torch.load(OLD)['state_dict']";

constexpr std::array<std::string_view, 5> kPickleExtensions{"pt", "pth", "bin", "ckpt", "tar"};

// The first bytes, and what to say.
constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kOtherFormats{{
    {"PK\3\4", kConvertPickle},
    {"\x80\2", kConvertPickle},
    {"version https://git-lfs", "is a Git LFS pointer, not the weights; run git lfs pull in its repository"},
    {"\x1f\x8b", "is compressed with gzip; unpack it first"},
    {"\x89HDF",
     "is an HDF5 file, as Keras writes; use the safetensors file of a ResNet from timm or torchvision"},
    {"<", "is a web page, not the weights; download the file itself"},
}};

bool is_of_backbone(std::string_view name) {
  return name.starts_with("conv1.") || name.starts_with("bn1.") ||
         (name.starts_with("layer") && name.find_first_of("0123456789") == 5) || name.starts_with("maxpool.");
}

// Whether it is one linear layer on the backbone's widest, and so last, activation.
bool is_plain_head(const Tensors& head, const Tensors& backbone) {
  if (head.size() != 2 || !head.contains("fc.weight") || !head.contains("fc.bias")) return false;
  std::int64_t width = 0;
  for (const auto& [name, tensor] : backbone) {
    if (tensor.shape.size() == 4) width = std::max(width, tensor.shape[0]);
  }
  const twinfuse::Shape& weight = head.at("fc.weight").shape;
  return weight.size() == 2 && weight[1] == width;
}

// What comes before the names of each ResNet in the file.
std::vector<std::string> backbone_prefixes(const Tensors& tensors) {
  constexpr std::string_view kFirstBlock = "layer1.0.conv1.weight";
  std::vector<std::string> prefixes;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(kFirstBlock)) prefixes.push_back(name.substr(0, name.size() - kFirstBlock.size()));
  }
  return prefixes;
}

}  // namespace

void refuse_other_format(const std::filesystem::path& path) {
  std::string start(32, '\0');
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return;
  if (std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount() == 0) return;
  if (start.substr(4, 5) == std::string("\0\0\0\0{", 5)) return;  // A safetensors file that is damaged.
  for (const auto& [signature, remark] : kOtherFormats) {
    if (start.starts_with(signature)) refuse(in_quotes(path), " ", remark, ".");
  }
  // PyTorch's older layouts start with no signature.
  const std::string extension = extension_of(path.filename().native());
  if (std::ranges::find(kPickleExtensions, extension) != kPickleExtensions.end())
    refuse(in_quotes(path), " ", kConvertPickle, ".");
}

std::vector<std::string> keep_backbone(Tensors& tensors, const std::string& file) {
  if (std::ranges::any_of(tensors, [](const auto& entry) {
        return entry.first.ends_with("embedder.embedder.convolution.weight");
      })) {
    refuse(
        file,
        " has the tensor names of Hugging Face's transformers library, and the trainer reads torchvision's. ",
        "Use the model.safetensors of one of timm's ResNets instead, such as timm/resnet50.a1_in1k.");
  }
  std::vector<std::string> prefixes = backbone_prefixes(tensors);
  if (prefixes.empty()) return {};
  if (prefixes.size() > 1) {
    for (std::string& prefix : prefixes) prefix = text("'", printable(prefix), "'");
    refuse(file, " holds several networks, under the prefixes ", listed(prefixes),
           "; save the tensors of just one.");
  }

  Tensors backbone, head;
  std::vector<std::string> removed;
  for (auto& [name, tensor] : tensors) {
    const bool inside = name.starts_with(prefixes[0]);
    const std::string plain = inside ? name.substr(prefixes[0].size()) : name;
    if (inside && is_of_backbone(plain)) {
      backbone[plain] = std::move(tensor);
    } else {
      head[plain] = std::move(tensor);
      removed.push_back(printable(name));
    }
  }
  if (removed.size() == 2 && is_plain_head(head, backbone)) {
    backbone.merge(head);
    removed.clear();
  }
  tensors = std::move(backbone);
  return removed;
}

}  // namespace train
