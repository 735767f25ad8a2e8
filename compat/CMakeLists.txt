set(uses core reference)
if(TWINFUSE_HAS_CUDA)
  list(APPEND uses gpu legacy graph native)
endif()
twinfuse_library(compat
  SOURCES checker.cpp choice.cpp comparator.cpp contest.cpp fault.cpp following.cpp offers.cpp
          plan_store.cpp platform.cpp
          range.cpp scratch.cpp selector.cpp survey.cpp trial.cpp twins.cpp
  USES ${uses})
target_link_libraries(twinfuse_compat PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(twinfuse_compat PRIVATE
  TWINFUSE_HAS_CUDA=$<BOOL:${TWINFUSE_HAS_CUDA}> TWINFUSE_VERSION="${PROJECT_VERSION}")
