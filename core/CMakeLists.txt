twinfuse_library(core SOURCES
  backend.cpp decompose.cpp device.cpp layer.cpp layer_spec.cpp op.cpp program.cpp report.cpp spec_text.cpp tensor.cpp
  text.cpp)
