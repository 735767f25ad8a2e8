# twinfuse_example(NAME SOURCES ... LINKS target ...) makes the program example_NAME, which is also a test.
function(twinfuse_example name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(example_${name} ${arg_SOURCES})
  target_link_libraries(example_${name} PRIVATE ${arg_LINKS})
  target_compile_options(example_${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  twinfuse_warnings(example_${name})
  add_test(NAME example_${name} COMMAND example_${name})
  set_tests_properties(example_${name} PROPERTIES
    SKIP_RETURN_CODE 77 ENVIRONMENT TWINFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endfunction()

foreach(name both_apis conv_bias_relu frozen_bn layer_norm tutorial)
  twinfuse_example(${name} SOURCES ${name}.cpp LINKS twinfuse)
endforeach()
foreach(name mobilenet_v2 se_resnet50d unet)
  twinfuse_example(${name} SOURCES networks/${name}.cpp LINKS twinfuse)
endforeach()
add_test(NAME example_tutorial_fault COMMAND example_tutorial --plant-fault)
set_tests_properties(example_tutorial_fault PROPERTIES
  PASS_REGULAR_EXPRESSION "Mismatch in layer conv1" ENVIRONMENT TWINFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
# These two folders are also projects of their own, which tests/package/run builds against an installed copy.
twinfuse_example(cpp_project SOURCES cpp_project/main.cpp LINKS twinfuse)
enable_language(C)
twinfuse_example(c_project SOURCES c_project/main.c LINKS twinfuse::c)
target_compile_options(example_c_project PRIVATE -std=c99 -pedantic-errors -Wall -Wextra)
if(NOT TWINFUSE_HAS_CUDA)
  return()
endif()
twinfuse_example(custom_trainer SOURCES custom_trainer.cpp trainer_kernels.cu LINKS twinfuse CUDA::cudart_static)

# The rest have no twinfuse in them.
if(NOT TWINFUSE_CUDNN_LIBRARY)
  message(STATUS "twinfuse: no cuDNN library to link; leaving out examples/cudnn")
  return()
endif()
foreach(name conv_bias conv_bias_activation conv_stats fused_ops_bottleneck layer_norm)
  twinfuse_example(cudnn_${name} SOURCES cudnn/${name}.cpp LINKS ${TWINFUSE_CUDNN_LIBRARY} CUDA::cudart_static)
  target_include_directories(example_cudnn_${name} SYSTEM PRIVATE ${TWINFUSE_CUDNN_INCLUDE_DIR})
endforeach()
# LD_PRELOAD cannot hold a path with a space, and the shim takes no cuDNN but the program's own.
add_dependencies(example_cudnn_fused_ops_bottleneck twinfuse_fusedops)
set_property(TEST example_cudnn_fused_ops_bottleneck PROPERTY WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set_property(TEST example_cudnn_fused_ops_bottleneck APPEND PROPERTY
  ENVIRONMENT LD_PRELOAD=./libtwinfuse_fusedops.so TWINFUSE_CUDNN=)
