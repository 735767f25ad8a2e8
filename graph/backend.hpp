#pragma once

#include "gpu/cudnn.hpp"

namespace twinfuse::graph {

// cuDNN's graph API, on raw backend descriptors.
std::shared_ptr<core::Backend> make_backend(gpu::CudnnPtr cudnn);

}  // namespace twinfuse::graph
