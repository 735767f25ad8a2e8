add_subdirectory(data)

# All but the commands, so that tests can link it. Of twinfuse it sees the public headers alone.
twinfuse_library(train_demo SOURCES
  batches.cpp benchmark.cpp classifier.cpp config_file.cpp console.cpp device.cpp device_images.cpp flags.cpp
  host_kernels.cpp job.cpp models.cpp options.cpp parameters.cpp score.cpp stop_signals.cpp train.cpp trainer.cpp
  ranks/buckets.cpp ranks/ranks.cpp
  saving/chart.cpp saving/foreign.cpp saving/metrics.cpp saving/recognize.cpp saving/recorder.cpp
  saving/run_folder.cpp saving/saved_model.cpp saving/shrink_filters.cpp)
target_link_libraries(twinfuse_train_demo
  PUBLIC twinfuse_static twinfuse_train_data Eigen3::Eigen
  PRIVATE Boost::program_options nlohmann_json::nlohmann_json)
if(TWINFUSE_HAS_CUDA)
  target_sources(twinfuse_train_demo PRIVATE cuda_kernels.cu cuda_queue.cpp)
  set_property(SOURCE device.cpp PROPERTY COMPILE_DEFINITIONS TRAIN_HAS_CUDA)
  target_link_libraries(twinfuse_train_demo PRIVATE CUDA::cudart_static)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
if(TWINFUSE_MPI)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(TWINFUSE_MPI AND MPI_FOUND)
  target_sources(twinfuse_train_demo PRIVATE ranks/mpi_ranks.cpp ranks/mpi_reducer.cpp)
  set_property(SOURCE ranks/ranks.cpp PROPERTY COMPILE_DEFINITIONS TRAIN_HAS_MPI)
  target_link_libraries(twinfuse_train_demo PRIVATE MPI::MPI_CXX)
  set_property(TARGET twinfuse_train_demo PROPERTY TWINFUSE_HAS_MPI ON)
  # NCCL is loaded at run time, so only its header is needed here.
  find_path(TWINFUSE_NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} $ENV{NCCL_ROOT} ${CUDAToolkit_INCLUDE_DIRS}
    PATH_SUFFIXES include)
  if(TWINFUSE_HAS_CUDA AND TWINFUSE_NCCL AND TWINFUSE_NCCL_INCLUDE_DIR)
    target_sources(twinfuse_train_demo PRIVATE ranks/nccl_reducer.cpp)
    target_include_directories(twinfuse_train_demo SYSTEM PRIVATE ${TWINFUSE_NCCL_INCLUDE_DIR})
    set_property(SOURCE ranks/mpi_ranks.cpp PROPERTY COMPILE_DEFINITIONS TRAIN_HAS_NCCL)
    target_link_libraries(twinfuse_train_demo PRIVATE ${CMAKE_DL_LIBS})
  elseif(TWINFUSE_HAS_CUDA)
    message(STATUS "twinfuse: no NCCL header (set NCCL_ROOT); twinfuse-train will use one GPU")
  endif()
else()
  message(STATUS "twinfuse: no MPI; twinfuse-train will run as one process")
endif()

add_executable(twinfuse-train
  benchmark_command.cpp command.cpp inference_commands.cpp main.cpp train_command.cpp)
target_link_libraries(twinfuse-train PRIVATE twinfuse_train_demo nlohmann_json::nlohmann_json)
twinfuse_warnings(twinfuse-train)
