// A replay file is a tensor file of a layer's inputs, with a format version and the spec in its metadata.
#pragma once

#include <string>

#include "twinfuse/spec.hpp"
#include "twinfuse/tensor_file.hpp"

namespace twinfuse::cli {

struct Replay {
  Spec spec;
  TensorFile inputs;
};

Replay read_replay(const std::string& path);
void write_replay(const std::string& path, Replay replay);

}  // namespace twinfuse::cli
