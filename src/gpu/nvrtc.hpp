// NVRTC, with which cuDNN compiles its run-time fusions. twinfuse itself compiles nothing.
#pragma once

#include <string>

namespace twinfuse::gpu {

struct Nvrtc {
  std::string problem = {};  // Empty if it works. Else a clause that says what is wrong, and the remedy.
  std::string version = {};  // Such as "13.0". Empty if no NVRTC could be loaded, as is the path.
  std::string path = {};
};

// Tries it once in each process, for that compute capability, or for its own default with zero.
const Nvrtc& nvrtc_for(int architecture);

}  // namespace twinfuse::gpu
