twinfuse_library(graph
  SOURCES activation.cpp backend.cpp conv_forward.cpp data_grad.cpp descriptor.cpp engines.cpp finalize.cpp
          layer_norm.cpp norm.cpp pattern.cpp pointwise.cpp pooling.cpp tail_grad.cpp weight_grad.cpp
  USES base ops device gpu)
