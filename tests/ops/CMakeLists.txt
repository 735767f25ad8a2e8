twinfuse_test(ops SOURCES ops_test.cpp inspector_test.cpp LINKS test_support)
