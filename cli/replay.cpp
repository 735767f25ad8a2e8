#include "replay.hpp"

#include "arguments.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::cli {
namespace {

constexpr const char* kFormatKey = "twinfuse.format";
constexpr const char* kSpecKey = "twinfuse.spec";
constexpr std::string_view kFormat = "1";

}  // namespace

Replay read_replay(const std::string& path) {
  TensorFile file = read_tensor_file(path);
  const auto metadata = [&](const std::string& key) {
    if (!file.metadata.contains(key)) {
      reject("'" + path + "' is not a replay file: its metadata has no " + key +
             ". check --save writes one.");
    }
    return file.metadata.at(key);
  };
  if (const std::string format = metadata(kFormatKey); format != kFormat) {
    reject("'" + path + "' has the replay format '" + format + "', and this twinfuse reads only format " +
           std::string(kFormat) + ". A newer format needs a newer twinfuse.");
  }
  const std::string spec = metadata(kSpecKey);
  try {
    return {parse_spec(spec), std::move(file)};
  } catch (const Error& error) {
    reject("The spec in '" + path + "' is wrong. " + error.what());
  }
}

void write_replay(const std::string& path, Replay replay) {
  replay.inputs.metadata[kFormatKey] = std::string(kFormat);
  replay.inputs.metadata[kSpecKey] = to_string(replay.spec);
  write_tensor_file(path, replay.inputs);
}

}  // namespace twinfuse::cli
