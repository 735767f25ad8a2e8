// The Gram form's three ops on small matrices.
#pragma once

#include "gpu/hardware.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native {

// The matrices' rows have to fit shared memory.
int most_gram_channels(const gpu::Hardware& hardware);
void launch_gram(const Launch& launch);

}  // namespace twinfuse::native
