find_package(ZLIB REQUIRED)

# The readers need neither a device nor the library, so their tests and fuzzers link this alone.
add_library(twinfuse_train_data STATIC images.cpp input_file.cpp mnist.cpp)
target_include_directories(twinfuse_train_data PUBLIC
  ${PROJECT_BINARY_DIR}/views/train_demo ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(twinfuse_train_data PUBLIC ZLIB::ZLIB)
twinfuse_warnings(twinfuse_train_data)
