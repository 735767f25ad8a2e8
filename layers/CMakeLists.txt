twinfuse_library(layers
  SOURCES block.cpp boundary.cpp call.cpp executable.cpp lowering.cpp memory_map.cpp planner.cpp schedule.cpp
  USES core compat)
