#include "train_demo/saving/saved_model.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "train_demo/data/fingerprint.hpp"
#include "train_demo/data/limits.hpp"
#include "train_demo/data/names.hpp"
#include "train_demo/errors.hpp"
#include "train_demo/saving/foreign.hpp"
#include "train_demo/saving/recognize.hpp"

namespace train {
namespace {

using SortedJson = nlohmann::json;

const std::string kVersion = "1";
const std::string kVersionKey = "twinfuse.checkpoint_version";
const std::string kInputsKey = "twinfuse.inputs";
const std::string kClassesKey = "twinfuse.classes";
const std::string kProgressKey = "twinfuse.progress";
const std::string kChecksumKey = "twinfuse.checksum";  // Files of twinfuse 0.1 have none.
constexpr std::string_view kCounterSuffix = "num_batches_tracked";
constexpr std::int64_t kMaxCount = std::int64_t{1} << 53;

// Of all tensors and of what our metadata says about them.
std::string checksum(const twinfuse::TensorFile& file) {
  Fingerprint hash({});
  for (const auto& [name, tensor] : file.tensors) {
    hash.add_all(name);
    hash.add_all(tensor.bytes);
  }
  for (const std::string& key : {kInputsKey, kClassesKey, kProgressKey}) {
    if (file.metadata.contains(key)) hash.add_all(file.metadata.at(key));
  }
  return text(std::hex, hash.value());
}

// Without the batch norms' counters, or what DistributedDataParallel and torch.compile put before a name.
Tensors with_plain_names(Tensors tensors) {
  Tensors plain;
  while (!tensors.empty()) {
    auto node = tensors.extract(tensors.begin());
    std::string& name = node.key();
    while (name.starts_with("module.") || name.starts_with("_orig_mod.")) name.erase(0, name.find('.') + 1);
    if (!name.ends_with(kCounterSuffix)) plain.insert(std::move(node));
  }
  return plain;
}

// Reads one JSON text of the metadata. All its errors are std::exceptions that name the field.
class Fields {
 public:
  Fields(const twinfuse::TensorFile& file, const std::string& key) {
    if (!file.metadata.contains(key)) fail(key, " is missing");
    json_ =
        SortedJson::parse(file.metadata.at(key), [](int depth, SortedJson::parse_event_t, const SortedJson&) {
          if (depth > 2) fail("it is nested too deeply");
          return true;
        });
  }

  const SortedJson& json() const { return json_; }

  std::int64_t whole(const char* name, std::int64_t low, std::int64_t high) const {
    const SortedJson& value = json_.at(name);
    if (!value.is_number_integer() || value.get<std::int64_t>() < low || value.get<std::int64_t>() > high)
      fail(name, " is not a whole number from ", low, " to ", high);
    return value.get<std::int64_t>();
  }

  static float number(const SortedJson& value, const char* name, float low) {
    if (!value.is_number() || value.get<double>() < low || value.get<double>() > FLT_MAX)
      fail(name, " is out of range");
    return value.get<float>();
  }

 private:
  SortedJson json_;
};

void read_metadata(const twinfuse::TensorFile& file, SavedModel& saved) {
  Architecture& architecture = saved.architecture;
  const Fields inputs(file, kInputsKey);
  architecture.image.height = static_cast<int>(inputs.whole("height", 1, kMaxInputSide));
  architecture.image.width = static_cast<int>(inputs.whole("width", 1, kMaxInputSide));
  for (int c = 0; c < architecture.image.channels; ++c) {
    architecture.normalization.mean[c] = Fields::number(inputs.json().at("mean").at(c), "mean", 0);
    architecture.normalization.inverse_std[c] =
        Fields::number(inputs.json().at("inverse_std").at(c), "inverse_std", FLT_MIN);
  }
  const auto classes = Fields(file, kClassesKey).json().get<std::vector<std::string>>();
  if (classes.size() != architecture.classes.size()) fail("the class names do not match fc.weight");
  architecture.classes = classes;

  const Fields progress(file, kProgressKey);
  const SortedJson& json = progress.json();
  saved.progress = {
      .flags = json.at("flags").get<FlagValues>(),
      .images_per_step = progress.whole("images_per_step", 1, kMaxImageCount),
      .data_fingerprint = std::stoull(json.at("data_fingerprint").get<std::string>(), nullptr, 16),
      .state = {.step = progress.whole("step", 0, kMaxCount),
                .skipped_steps = progress.whole("skipped_steps", 0, kMaxCount),
                .loss = Fields::number(json.at("loss"), "loss", -FLT_MAX),
                .loss_scale = Fields::number(json.at("loss_scale"), "loss_scale", 0),
                .good_steps =
                    static_cast<int>(progress.whole("good_steps", 0, LossScaling().growth_interval - 1))}};
}

// A path that is not UTF-8 is not kept right, and has to be given again.
std::string dump(const SortedJson& json) {
  return json.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
}

}  // namespace

SavedModel read_saved_model(const std::filesystem::path& path) {
  twinfuse::TensorFile file;
  try {
    file = twinfuse::read_tensor_file(path);
  } catch (const twinfuse::Error&) {
    refuse_other_format(path);
    throw;
  }
  const std::string name = in_quotes(path);
  const bool ours = file.metadata.contains(kVersionKey);
  if (ours && file.metadata.at(kVersionKey) != kVersion) {
    refuse(name, " has checkpoint format ", printable(file.metadata.at(kVersionKey)),
           ", but this version reads ", kVersion, "; use a later twinfuse.");
  }
  const bool damaged =
      file.metadata.contains(kChecksumKey) && file.metadata.at(kChecksumKey) != checksum(file);
  SavedModel saved{.tensors = with_plain_names(std::move(file.tensors))};
  if (!ours) saved.unused = keep_backbone(saved.tensors, name);
  saved.architecture = recognize(saved.tensors, name);
  try {
    if (ours) read_metadata(file, saved);
  } catch (const std::exception& error) {
    refuse("The metadata of ", name, " is damaged: ", printable(error.what()), ".");
  }
  if (damaged) {
    refuse(name,
           " is damaged: its contents do not match its checksum. Restore it from a copy. If you changed it "
           "on purpose, remove ",
           kChecksumKey, " from its metadata.");
  }
  return saved;
}

void write_saved_model(const std::filesystem::path& path, const Architecture& architecture, Tensors tensors,
                       const Progress& progress) {
  const StepState& state = progress.state;
  twinfuse::TensorFile file{.tensors = std::move(tensors)};
  twinfuse::HostTensor counter{twinfuse::DType::kI64, {}, std::vector<std::byte>(sizeof state.step)};
  std::memcpy(counter.bytes.data(), &state.step, sizeof state.step);
  for (const twinfuse::ParameterInfo& info : architecture.network().parameters()) {
    if (info.kind != twinfuse::ParameterKind::kRunningMean) continue;
    file.tensors[text(info.name.substr(0, info.name.rfind('.') + 1), kCounterSuffix)] = counter;
  }
  const auto by_channel = [&](const float* values) {
    return std::vector(values, values + architecture.image.channels);
  };
  file.metadata = {{"format", "pt"},
                   {kVersionKey, kVersion},
                   {kInputsKey, dump({{"height", architecture.image.height},
                                      {"width", architecture.image.width},
                                      {"mean", by_channel(architecture.normalization.mean)},
                                      {"inverse_std", by_channel(architecture.normalization.inverse_std)}})},
                   {kClassesKey, dump(architecture.classes)},
                   {kProgressKey, dump({{"flags", progress.flags},
                                        {"images_per_step", progress.images_per_step},
                                        {"data_fingerprint", text(std::hex, progress.data_fingerprint)},
                                        {"step", state.step},
                                        {"skipped_steps", state.skipped_steps},
                                        {"loss", state.loss},
                                        {"loss_scale", state.loss_scale},
                                        {"good_steps", state.good_steps}})}};
  file.metadata[kChecksumKey] = checksum(file);
  twinfuse::write_tensor_file(path, file);
}

void remove_momentum(Tensors& tensors) {
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with(kMomentumPrefix); });
}

std::string first_non_finite(const Tensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!std::ranges::all_of(tensor.values(), [](double value) { return std::isfinite(value); })) return name;
  }
  return {};
}

}  // namespace train
