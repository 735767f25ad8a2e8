add_library(test_lab STATIC lab.cpp)
target_link_libraries(test_lab PUBLIC test_support)
target_compile_options(test_lab PRIVATE -O1)
twinfuse_warnings(test_lab)

twinfuse_test(compat SOURCES caching_test.cpp checking_test.cpp choosing_test.cpp flat_data_test.cpp plan_store_test.cpp LINKS test_lab)
