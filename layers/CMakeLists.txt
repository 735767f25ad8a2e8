twinfuse_library(layers
  SOURCES audit.cpp block.cpp boundary.cpp call.cpp decisions.cpp exchange.cpp executable.cpp junctions.cpp
          lowering.cpp memory_map.cpp overlap.cpp planner.cpp profile.cpp replay.cpp roofline.cpp schedule.cpp
          schedule_search.cpp simple_layers.cpp
  USES core compat)
