twinfuse_library(ops SOURCES backend.cpp decompose.cpp describe.cpp group.cpp op.cpp options.cpp program.cpp report.cpp USES base)
