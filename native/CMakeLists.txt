twinfuse_library(native
  SOURCES backend.cpp gemm.cpp gradient.cu inspector.cpp inspector_kernels.cu pooling.cu statistics.cu tail.cu
  USES core gpu)
