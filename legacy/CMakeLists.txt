twinfuse_library(legacy
  SOURCES activation.cpp backend.cpp classic.cpp conv_bias.cpp conv_forward.cpp data_grad.cpp descriptors.cpp
          finalize.cpp fused_op.cpp norm.cpp pointwise.cpp pooling.cpp tail.cpp tail_grad.cpp weight_grad.cpp
  USES base ops device gpu)
