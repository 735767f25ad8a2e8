#pragma once

// Marks code that both the host and CUDA kernels run.
#ifdef __CUDACC__
#define TWINFUSE_PORTABLE __host__ __device__ inline
#else
#define TWINFUSE_PORTABLE inline
#endif
