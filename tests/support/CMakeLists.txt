add_library(test_support STATIC op_catalogue.cpp op_run.cpp rig.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC
  twinfuse_static twinfuse_api twinfuse_verify twinfuse_runtime twinfuse_passes twinfuse_compat twinfuse_reference
  twinfuse_network twinfuse_base twinfuse_ops twinfuse_device GTest::gtest)
target_compile_options(test_support PRIVATE -O1)
twinfuse_warnings(test_support)
