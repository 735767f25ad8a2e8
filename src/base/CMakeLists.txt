twinfuse_library(base SOURCES tensor.cpp text.cpp)
