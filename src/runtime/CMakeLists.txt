twinfuse_library(runtime
  SOURCES audit.cpp audit_verdict.cpp boundary.cpp call.cpp decisions.cpp executable.cpp layout.cpp memory_map.cpp
          overlap.cpp profile.cpp replay.cpp roofline.cpp
  USES base ops device network compat passes)
