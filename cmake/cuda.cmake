# Sets TWINFUSE_HAS_CUDA. cuDNN and cuBLASLt are loaded at run time, so only their headers are needed here.
set(TWINFUSE_HAS_CUDA OFF)
if(NOT TWINFUSE_CUDA)
  return()
endif()

# pip hides a build's messages, so there a missing part is an error.
function(twinfuse_do_without_cuda reason)
  if(SKBUILD)
    message(FATAL_ERROR "twinfuse: ${reason}. For the CPU alone, install with CMAKE_ARGS=-DTWINFUSE_CUDA=OFF.")
  endif()
  message(STATUS "twinfuse: ${reason}; building for the CPU only")
endfunction()

if(SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_wheels.cmake)
endif()

find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  twinfuse_do_without_cuda("no CUDA toolkit of version 12 or later")
  return()
endif()

find_path(TWINFUSE_CUDNN_INCLUDE_DIR cudnn_graph.h
  HINTS ${CUDNN_ROOT} $ENV{CUDNN_ROOT} ${CUDAToolkit_INCLUDE_DIRS} PATHS ${cudnn_wheel} PATH_SUFFIXES include)
if(NOT TWINFUSE_CUDNN_INCLUDE_DIR)
  twinfuse_do_without_cuda("no cuDNN 9 headers (set CUDNN_ROOT)")
  return()
endif()

# Where the library looks last for cuBLASLt and cuDNN. pip deletes the wheels of a build, and has others beside ours.
if(NOT TWINFUSE_CUDA_FOLDER)
  set(TWINFUSE_CUDA_FOLDER ${CUDAToolkit_LIBRARY_DIR})
endif()
get_filename_component(cudnn_root ${TWINFUSE_CUDNN_INCLUDE_DIR} DIRECTORY)
if(cudnn_root STREQUAL "${cudnn_wheel}")
  set(cudnn_root $ORIGIN/../nvidia/cudnn)
endif()
set(TWINFUSE_CUDNN_FOLDER ${cudnn_root}/lib)

# Only for programs that call cuDNN themselves. Python's cuDNN package has the library under its versioned name only.
find_library(TWINFUSE_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 NAMES_PER_DIR
  HINTS ${TWINFUSE_CUDNN_INCLUDE_DIR}/.. ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 89-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
  if(CUDAToolkit_VERSION_MAJOR LESS 13)
    list(PREPEND CMAKE_CUDA_ARCHITECTURES 70-real)
  endif()
endif()
enable_language(CUDA)
# CMake before 3.25.2 does not know nvcc's flag for C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(TWINFUSE_HAS_CUDA ON)
