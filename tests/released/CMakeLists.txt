enable_language(C)
set(release ${CMAKE_CURRENT_SOURCE_DIR}/0.1)

twinfuse_test(released SOURCES released_test.cpp LINKS twinfuse nlohmann_json::nlohmann_json)
target_compile_definitions(released_test PRIVATE TWINFUSE_RELEASED="${release}")

add_test(NAME ReleasedFiles COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/unchanged_test.sh 0.1)
add_test(NAME ReleasedCInterface
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c_interface_test.sh ${CMAKE_C_COMPILER} ${release} $<TARGET_FILE:twinfuse>)

# Frozen code cannot follow new rules, so it gets no warning flags and is hidden from clang-tidy.
function(twinfuse_released_example name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(released_${name} ${arg_SOURCES})
  target_link_libraries(released_${name} PRIVATE ${arg_LINKS})
  target_compile_options(released_${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  set_target_properties(released_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ReleasedExamples.${name} COMMAND released_${name})
  set_tests_properties(ReleasedExamples.${name} PROPERTIES
    SKIP_RETURN_CODE 77 ENVIRONMENT TWINFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endfunction()

# Today's library with the released header alone.
add_library(released_c INTERFACE)
target_include_directories(released_c INTERFACE ${release}/include)
target_link_libraries(released_c INTERFACE $<LINK_ONLY:twinfuse>)
twinfuse_released_example(c_project SOURCES ${release}/examples/c_project/main.c LINKS released_c)

set(names both_apis conv_bias_relu frozen_bn layer_norm)
file(GLOB_RECURSE copies CONFIGURE_DEPENDS ${release}/*.cpp ${release}/*.hpp ${release}/*.cu)
if(NOT copies)
  # examples/ still builds and runs the released C++ files. This fails to configure if it drops one.
  list(TRANSFORM names PREPEND example_)
  add_custom_target(released_examples)
  add_dependencies(released_examples ${names} example_cpp_project)
  return()
endif()

# The files include each other, so the copies and the unchanged ones are gathered in one folder.
file(STRINGS ${release}/SHA256SUMS paths REGEX "\\.(cpp|hpp|cu)$")
list(TRANSFORM paths REPLACE "^[0-9a-f]+ +" "")
foreach(path IN LISTS paths)
  if(EXISTS ${release}/${path})
    configure_file(${release}/${path} ${path} COPYONLY)
  else()
    configure_file(${PROJECT_SOURCE_DIR}/${path} ${path} COPYONLY)
  endif()
endforeach()
set(gathered ${CMAKE_CURRENT_BINARY_DIR}/examples)
foreach(name IN LISTS names)
  twinfuse_released_example(${name} SOURCES ${gathered}/${name}.cpp LINKS twinfuse)
endforeach()
twinfuse_released_example(cpp_project SOURCES ${gathered}/cpp_project/main.cpp LINKS twinfuse)
if(TWINFUSE_HAS_CUDA)
  twinfuse_released_example(custom_trainer
    SOURCES ${gathered}/custom_trainer.cpp ${gathered}/trainer_kernels.cu LINKS twinfuse CUDA::cudart_static)
endif()
