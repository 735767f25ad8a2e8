add_executable(twinfuse-bench-loader loader.cpp)
target_link_libraries(twinfuse-bench-loader PRIVATE twinfuse_train_data)
twinfuse_warnings(twinfuse-bench-loader)

if(NOT TWINFUSE_HAS_CUDA)
  return()
endif()

# The trainer lends its stream, its timing and its ResNet. Like it, this sees the public headers alone.
add_executable(twinfuse-bench changing_shapes.cpp layer_timing.cpp main.cpp tensors.cpp workload.cpp)
target_link_libraries(twinfuse-bench PRIVATE
  twinfuse_train_demo Boost::program_options nlohmann_json::nlohmann_json)
twinfuse_warnings(twinfuse-bench)

# It links the shim ahead of cuDNN. No layer is just this op, so it takes the graph backend's plan from compat.
if(TWINFUSE_CUDNN_LIBRARY)
  add_executable(twinfuse-bench-shim shim.cpp)
  target_link_libraries(twinfuse-bench-shim PRIVATE twinfuse_fusedops ${TWINFUSE_CUDNN_LIBRARY}
    twinfuse_compat twinfuse_gpu twinfuse_base twinfuse_ops twinfuse_device
    Boost::program_options nlohmann_json::nlohmann_json)
  twinfuse_warnings(twinfuse-bench-shim)
endif()

# The public API runs only the winner of each op, so this takes the candidates from compat.
add_library(twinfuse_kernel_shares STATIC kernel_cases.cpp kernel_shares.cpp)
target_include_directories(twinfuse_kernel_shares PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(twinfuse_kernel_shares
  PUBLIC twinfuse_compat twinfuse_base twinfuse_ops twinfuse_device PRIVATE twinfuse_network nlohmann_json::nlohmann_json)
twinfuse_warnings(twinfuse_kernel_shares)

add_executable(twinfuse-bench-kernels kernels.cpp)
target_link_libraries(twinfuse-bench-kernels PRIVATE
  twinfuse_kernel_shares twinfuse_runtime twinfuse_network Boost::program_options)
twinfuse_warnings(twinfuse-bench-kernels)

find_package(Python3 3.10 COMPONENTS Interpreter)
if(TWINFUSE_TESTS AND Python3_FOUND)
  add_test(NAME BenchLayers COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.py)
  set_tests_properties(BenchLayers PROPERTIES ENVIRONMENT TWINFUSE_BENCH=$<TARGET_FILE:twinfuse-bench>)
endif()
