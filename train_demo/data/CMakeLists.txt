find_package(JPEG REQUIRED)  # It must be libjpeg-turbo, which can decode a crop.
find_package(PNG 1.6.32 REQUIRED)
find_package(ZLIB REQUIRED)

# The readers need neither a device nor the library, so their tests and fuzzers link this alone.
add_library(twinfuse_train_data STATIC
  cifar.cpp dataset.cpp folder_layout.cpp geometry.cpp held_out.cpp idx.cpp image_file.cpp image_folder.cpp
  images.cpp input_file.cpp jpeg.cpp loader.cpp mnist.cpp names.cpp packed.cpp png.cpp resize.cpp walk.cpp)
target_include_directories(twinfuse_train_data PUBLIC
  ${PROJECT_BINARY_DIR}/views/train_demo ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(twinfuse_train_data PUBLIC ZLIB::ZLIB PRIVATE JPEG::JPEG PNG::PNG Threads::Threads)
twinfuse_warnings(twinfuse_train_data)
