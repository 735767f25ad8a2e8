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

find_package(Python3 3.10 COMPONENTS Interpreter)
if(TWINFUSE_TESTS AND Python3_FOUND)
  add_test(NAME BenchLayers COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/layers_test.py)
  set_tests_properties(BenchLayers PROPERTIES ENVIRONMENT TWINFUSE_BENCH=$<TARGET_FILE:twinfuse-bench>)
endif()
