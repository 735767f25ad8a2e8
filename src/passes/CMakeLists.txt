twinfuse_library(passes
  SOURCES block.cpp exchange.cpp junctions.cpp lowering.cpp planner.cpp schedule.cpp schedule_search.cpp
          simple_layers.cpp
  USES base ops device network compat)
