twinfuse_library(ops SOURCES backend.cpp decompose.cpp describe.cpp op.cpp options.cpp program.cpp report.cpp USES base)
