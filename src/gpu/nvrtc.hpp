// NVRTC, with which cuDNN compiles its run-time fusions. twinfuse itself compiles nothing.
#pragma once

#include <string>

namespace twinfuse::gpu {

// Empty if NVRTC works. Else a clause that says what is missing or wrong, and the remedy.
// Worked out once per process, without a GPU.
const std::string& nvrtc_problem();

// Such as "13.0". Empty if no NVRTC could be loaded, as is the path.
const std::string& nvrtc_version();
const std::string& nvrtc_path();

}  // namespace twinfuse::gpu
