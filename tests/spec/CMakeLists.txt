twinfuse_test(spec SOURCES spec_test.cpp LINKS twinfuse_core)
