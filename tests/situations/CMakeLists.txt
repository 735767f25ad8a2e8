twinfuse_test(situations
  SOURCES bias_shape_test.cpp layer_norm_test.cpp pointers_test.cpp small_conv_bias_test.cpp which_api_test.cpp
  LINKS test_support)
if(NOT TWINFUSE_HAS_CUDA)
  return()
endif()

# The test finds the stub beside its own program, so the two can be moved together.
add_library(twinfuse_nvrtc_stub MODULE nvrtc_stub.cpp)
set_target_properties(twinfuse_nvrtc_stub PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_dependencies(situations_test twinfuse_nvrtc_stub)
target_sources(situations_test PRIVATE without_nvrtc_test.cpp)
set_source_files_properties(without_nvrtc_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "TWINFUSE_NVRTC_STUB=\"libtwinfuse_nvrtc_stub.so\";TWINFUSE_NVRTC_SONAME=\"libnvrtc.so.${CUDAToolkit_VERSION_MAJOR}\"")
