twinfuse_library(reference USES base ops device definition SOURCES
  activation.cpp backend.cpp batch_norm.cpp batch_norm_grad.cpp call.cpp convolution.cpp excitation.cpp gate.cpp gemm.cpp
  gram.cpp host_device.cpp inspector.cpp layer_norm.cpp parallel.cpp pointwise.cpp pooling.cpp resampling.cpp)
target_link_libraries(twinfuse_reference PRIVATE Eigen3::Eigen Threads::Threads)

# Without contraction, x * scale + bias rounds alike in forward and backward. Eigen's products still use FMA.
# -fno-trapping-math lets selections vectorize and changes no value.
target_compile_options(twinfuse_reference PRIVATE -O3 -ffp-contract=off -fno-trapping-math -fopenmp-simd)
if(TWINFUSE_NATIVE_CPU)
  include(${PROJECT_SOURCE_DIR}/cmake/native_cpu.cmake)
  twinfuse_native_cpu(twinfuse_reference)
endif()
# g++ 12 wrongly finds uninitialized values in its own AVX-512 intrinsics.
set_source_files_properties(gemm.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
