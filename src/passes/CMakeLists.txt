twinfuse_library(passes
  SOURCES attachments.cpp copies.cpp exchange.cpp forms.cpp fusions.cpp lowering.cpp pairs.cpp planner.cpp
          rewriter.cpp search.cpp squeeze_excite.cpp sums.cpp
  USES base ops device network compat)
