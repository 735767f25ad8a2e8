twinfuse_library(network SOURCES layer.cpp layer_spec.cpp spec_text.cpp USES base ops)
