twinfuse_library(shim
  SOURCES arguments.cpp descriptors.cpp labels.cpp layout.cpp library.cpp log.cpp machine.cpp packs.cpp planner.cpp
          recipe.cpp report.cpp runner.cpp settings.cpp shim.cpp
  USES base ops device io gpu compat)
target_link_libraries(twinfuse_shim PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_library(twinfuse_fusedops SHARED exports.cpp)
target_link_libraries(twinfuse_fusedops PRIVATE
  twinfuse_shim twinfuse_compat twinfuse_gpu twinfuse_base twinfuse_ops twinfuse_device)
twinfuse_warnings(twinfuse_fusedops)
# Its threads and its CUDA runtime outlive dlclose, so the library is never unloaded.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(twinfuse_fusedops PRIVATE
  LINKER:--version-script=${exports} LINKER:-z,nodelete LINKER:--no-undefined)
set_target_properties(twinfuse_fusedops PROPERTIES
  LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The script finds the shim from its own place, here and once it is installed.
set(to_libraries ../lib)
configure_file(twinfuse-shim-front.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/twinfuse-shim-front @ONLY)
