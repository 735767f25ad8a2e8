twinfuse_library(api
  SOURCES context.cpp doctor.cpp fold.cpp module.cpp plan.cpp report_json.cpp
          c/boundary.cpp c/context.cpp c/layer.cpp c/layer_options.cpp c/network.cpp c/plan.cpp
  USES base ops device network compat passes runtime)
# A context writes its replays through a public function that verify/ defines.
target_link_libraries(twinfuse_api PRIVATE nlohmann_json::nlohmann_json INTERFACE $<LINK_ONLY:twinfuse_verify>)
target_compile_definitions(twinfuse_api PRIVATE TWINFUSE_VERSION="${PROJECT_VERSION}")

# What users link. It shows them the public headers and nothing else, and those mark what it exports.
add_library(twinfuse SHARED)
foreach(folder api verify io network ops base)  # Those that define public functions.
  target_sources(twinfuse PRIVATE $<TARGET_OBJECTS:twinfuse_${folder}>)
endforeach()
add_library(twinfuse::twinfuse ALIAS twinfuse)
target_include_directories(twinfuse INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(twinfuse INTERFACE cxx_std_20)
target_link_libraries(twinfuse PRIVATE twinfuse_runtime)
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
configure_file(exports.map.in ${exports} @ONLY)
# Its threads and its CUDA runtime outlive dlclose, so the library is never unloaded.
target_link_options(twinfuse PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete LINKER:--no-undefined)
set_target_properties(twinfuse PROPERTIES LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  VERSION ${PROJECT_VERSION} SOVERSION 0)

# The same library for users of twinfuse.h alone, who need no C++20 compiler.
add_library(twinfuse_c INTERFACE)
add_library(twinfuse::c ALIAS twinfuse_c)
set_target_properties(twinfuse_c PROPERTIES EXPORT_NAME c)
target_include_directories(twinfuse_c INTERFACE $<TARGET_PROPERTY:twinfuse,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(twinfuse_c INTERFACE $<LINK_ONLY:twinfuse>)

# The same for programs whose tests also link the library's insides.
add_library(twinfuse_static INTERFACE)
target_include_directories(twinfuse_static INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(twinfuse_static INTERFACE $<LINK_ONLY:twinfuse_api>)
