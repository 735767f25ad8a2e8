# The target `twinfuse` is the library.
add_executable(twinfuse-cli arguments.cpp main.cpp)
set_target_properties(twinfuse-cli PROPERTIES OUTPUT_NAME twinfuse)
target_link_libraries(twinfuse-cli PRIVATE twinfuse Boost::program_options nlohmann_json::nlohmann_json)
twinfuse_warnings(twinfuse-cli)
