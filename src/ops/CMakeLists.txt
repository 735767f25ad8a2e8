twinfuse_library(ops SOURCES backend.cpp decompose.cpp describe.cpp group.cpp options.cpp ports.cpp program.cpp report.cpp USES base)
