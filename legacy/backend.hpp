#pragma once

#include "gpu/cudnn.hpp"

namespace twinfuse::legacy {

// cudnnFusedOps, and the classic calls where it has nothing.
std::shared_ptr<core::Backend> make_backend(gpu::CudnnPtr cudnn);

}  // namespace twinfuse::legacy
