twinfuse_library(gpu
  SOURCES convert.cu cublas_lt.cpp cuda_device.cpp cuda_error.cpp cudnn.cpp exchange.cu hardware.cpp
          nvrtc.cpp shared_library.cpp side_streams.cpp versions.cpp
  USES base ops device)
target_include_directories(twinfuse_gpu SYSTEM PUBLIC ${TWINFUSE_CUDNN_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(twinfuse_gpu PUBLIC CUDA::cudart_static PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(twinfuse_gpu PRIVATE
  TWINFUSE_CUDNN_FOLDER="${TWINFUSE_CUDNN_FOLDER}" TWINFUSE_CUDA_FOLDER="${TWINFUSE_CUDA_FOLDER}")
