set(uses base ops device reference)
if(TWINFUSE_HAS_CUDA)
  list(APPEND uses gpu legacy graph native)
endif()
twinfuse_library(compat
  SOURCES platform.cpp scratch.cpp
          check/checker.cpp check/comparator.cpp check/fault.cpp check/range.cpp check/twins.cpp
          select/choice.cpp select/contest.cpp select/following.cpp select/offers.cpp select/plan_store.cpp
          select/selector.cpp select/survey.cpp select/trial.cpp
  USES ${uses})
target_link_libraries(twinfuse_compat PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(twinfuse_compat PRIVATE
  TWINFUSE_HAS_CUDA=$<BOOL:${TWINFUSE_HAS_CUDA}> TWINFUSE_VERSION="${PROJECT_VERSION}")
