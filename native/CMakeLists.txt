twinfuse_library(native
  SOURCES backend.cpp direct_convolution.cu gemm.cpp gradient.cu inspector.cpp inspector_kernels.cu
          layer_norm.cu pooling.cu statistics.cu tail.cu
          stem_forward.cu stem_offer.cpp stem_pooling.cu stem_weight_gradient.cu
  USES core gpu)
