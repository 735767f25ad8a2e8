add_subdirectory(data)

# All but main(), so that tests can link it. Of twinfuse it sees the public headers alone.
twinfuse_library(train_demo SOURCES
  benchmark.cpp console.cpp device.cpp device_images.cpp host_kernels.cpp models.cpp
  options.cpp parameters.cpp train.cpp trainer.cpp)
target_link_libraries(twinfuse_train_demo PUBLIC twinfuse_static twinfuse_train_data PRIVATE Boost::program_options)
if(TWINFUSE_HAS_CUDA)
  target_sources(twinfuse_train_demo PRIVATE cuda_kernels.cu cuda_queue.cpp)
  target_compile_definitions(twinfuse_train_demo PRIVATE TRAIN_HAS_CUDA)
  target_link_libraries(twinfuse_train_demo PRIVATE CUDA::cudart_static)
endif()

add_executable(twinfuse-train main.cpp)
target_link_libraries(twinfuse-train PRIVATE twinfuse_train_demo nlohmann_json::nlohmann_json)
twinfuse_warnings(twinfuse-train)
