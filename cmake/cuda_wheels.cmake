# Under pip: points the search for CUDA at NVIDIA's wheels, which pyproject.toml asks for, where the machine has none.
function(twinfuse_find_wheel variable name folder)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('${name}').locate_file('${folder}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

twinfuse_find_wheel(toolkit_wheel nvidia-cuda-nvcc nvidia/cu13)
twinfuse_find_wheel(cudnn_wheel nvidia-cudnn-cu13 nvidia/cudnn)

# The machine's own toolkit comes first, since it suits the machine's driver.
find_program(own_nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
execute_process(COMMAND ${own_nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(toolkit_wheel AND (TWINFUSE_CUDA_WHEELS OR NOT banner MATCHES "release (1[2-9]|[2-9][0-9])\\."))
  message(STATUS "twinfuse: taking CUDA from NVIDIA's wheels in ${toolkit_wheel}")
  set(CUDAToolkit_ROOT ${toolkit_wheel})
  set(CUDNN_ROOT ${cudnn_wheel})
  set(CMAKE_CUDA_COMPILER ${toolkit_wheel}/bin/nvcc)
  # The wheels have lib/ where nvcc expects lib64/, and no libcudart.so.
  string(APPEND CMAKE_CUDA_FLAGS " $ENV{CUDAFLAGS} -L\"${toolkit_wheel}/lib\"")
  set(CUDA_CUDART ${toolkit_wheel}/lib/libcudart.so.13 CACHE FILEPATH "")
  set(TWINFUSE_CUDA_FOLDER $ORIGIN/../nvidia/cu13/lib)
endif()
