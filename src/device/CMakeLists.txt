twinfuse_library(device SOURCES device.cpp USES base ops)
