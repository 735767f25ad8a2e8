twinfuse_library(verify
  SOURCES check_layer.cpp check_report.cpp generate_inputs.cpp layer_judge.cpp plain_runs.cpp profile.cpp
          profile_report.cpp replay.cpp run_layer.cpp
  USES base ops device network io compat passes runtime api)
target_link_libraries(twinfuse_verify PRIVATE nlohmann_json::nlohmann_json)
