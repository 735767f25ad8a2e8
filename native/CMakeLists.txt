twinfuse_library(native
  SOURCES backend.cpp direct_convolution.cu gemm.cpp gradient.cu inspector.cpp inspector_kernels.cu
          inspector_columns.cu inspector_sums.cu
          layer_norm.cu pooling.cu statistics.cu tail.cu
  USES core gpu)
