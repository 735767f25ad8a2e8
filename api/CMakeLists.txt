twinfuse_library(api
  SOURCES check_layer.cpp check_report.cpp context.cpp doctor.cpp fold.cpp generate_inputs.cpp module.cpp
          oracle.cpp plan.cpp profile.cpp profile_report.cpp replay.cpp report_json.cpp run_layer.cpp
  USES core io compat layers)
target_link_libraries(twinfuse_api PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(twinfuse_api PRIVATE TWINFUSE_VERSION="${PROJECT_VERSION}")

# What users link. It shows them the public headers and nothing else.
add_library(twinfuse INTERFACE)
add_library(twinfuse::twinfuse ALIAS twinfuse)
target_include_directories(twinfuse INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(twinfuse INTERFACE cxx_std_20)
target_link_libraries(twinfuse INTERFACE $<LINK_ONLY:twinfuse_api>)
