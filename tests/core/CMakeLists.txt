twinfuse_test(core SOURCES core_test.cpp inspector_test.cpp LINKS test_support)
