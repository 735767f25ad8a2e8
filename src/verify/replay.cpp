#include "twinfuse/replay.hpp"

#include "base/text.hpp"
#include "verify/layer_inputs.hpp"

namespace twinfuse {
namespace {

constexpr const char* kFormatKey = "twinfuse.format";
constexpr const char* kSpecKey = "twinfuse.spec";
constexpr std::string_view kFormat = "1";

// Spec text keeps no names, so a layer that is read back has the default ones, in the same order.
std::map<std::string, std::string> default_names(const Layer& layer, const std::string& spec) {
  const std::vector<ParameterInfo> own = layer.parameters(), read = parse_spec(spec).layer.parameters();
  std::map<std::string, std::string> names;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::string prefix = own[i].trainable() ? api::kGradientPrefix : api::kUpdatedPrefix;
    names[own[i].name] = read.at(i).name;
    names[prefix + own[i].name] = prefix + read.at(i).name;
  }
  return names;
}

}  // namespace

Replay read_replay(const std::filesystem::path& path) {
  TensorFile file = read_tensor_file(path);
  const auto metadata = [&](const std::string& key) {
    core::require(file.metadata.contains(key), "'", path.string(),
                  "' is not a replay file: its metadata has no ", key, ". check --save writes one.");
    return file.metadata.at(key);
  };
  const std::string format = metadata(kFormatKey);
  core::require(format == kFormat, "'", path.string(), "' has the replay format '", format,
                "', and this twinfuse reads only format ", kFormat,
                ". A newer format needs a newer twinfuse.");
  const std::string spec = metadata(kSpecKey);
  try {
    return {parse_spec(spec), std::move(file)};
  } catch (const Error& error) {
    core::fail(ErrorCode::kInvalidArgument, "The spec in '", path.string(), "' is wrong. ", error.what());
  }
}

void write_replay(const std::filesystem::path& path, const Replay& replay) {
  const std::string spec = to_string(replay.spec);
  const std::map<std::string, std::string> names = default_names(replay.spec.layer, spec);
  TensorFile file{.metadata = replay.tensors.metadata};
  file.metadata[kFormatKey] = std::string(kFormat);
  file.metadata[kSpecKey] = spec;
  for (const auto& [name, tensor] : replay.tensors.tensors) {
    const std::string& stored = names.contains(name) ? names.at(name) : name;
    core::require(file.tensors.emplace(stored, tensor).second, "Two tensors would be saved as '", stored,
                  "', which spec text gives to one of the layer's parameters. Rename or drop the other.");
  }
  write_tensor_file(path, file);
}

}  // namespace twinfuse
