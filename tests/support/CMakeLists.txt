add_library(test_random_network STATIC random_network.cpp)
target_include_directories(test_random_network PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_random_network PUBLIC twinfuse_static twinfuse_base twinfuse_ops twinfuse_network)
target_compile_options(test_random_network PRIVATE -O1)
twinfuse_warnings(test_random_network)

add_library(test_support STATIC op_catalogue.cpp op_run.cpp rig.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC
  twinfuse_static twinfuse_api twinfuse_verify twinfuse_runtime twinfuse_passes twinfuse_compat twinfuse_reference
  twinfuse_network twinfuse_base twinfuse_ops twinfuse_device test_random_network GTest::gtest)
target_compile_options(test_support PRIVATE -O1)
twinfuse_warnings(test_support)
