twinfuse_library(passes
  SOURCES copies.cpp exchange.cpp forms.cpp fusions.cpp groups.cpp lowering.cpp planner.cpp rewriter.cpp search.cpp
          squeeze_excite.cpp sums.cpp
  USES base ops device network compat)
