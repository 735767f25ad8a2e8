if(NOT TARGET twinfuse_train_data)
  return()
endif()

find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)

add_library(train_data_fixtures STATIC encoders.cpp fixtures.cpp)
target_link_libraries(train_data_fixtures PUBLIC twinfuse_train_data GTest::gmock PRIVATE JPEG::JPEG PNG::PNG)
twinfuse_warnings(train_data_fixtures)

twinfuse_test(train_data
  SOURCES cifar_test.cpp dataset_test.cpp geometry_test.cpp image_file_test.cpp image_folder_test.cpp
    loader_test.cpp mnist_test.cpp
  LINKS train_data_fixtures)
