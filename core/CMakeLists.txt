twinfuse_library(core SOURCES
  backend.cpp device.cpp layer.cpp layer_spec.cpp op.cpp tensor.cpp text.cpp)
