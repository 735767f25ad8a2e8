twinfuse_library(io SOURCES atomic_file.cpp header.cpp host_tensor.cpp tensor_file.cpp USES base)
target_link_libraries(twinfuse_io PRIVATE nlohmann_json::nlohmann_json)
