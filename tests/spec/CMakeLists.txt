twinfuse_test(spec SOURCES spec_test.cpp LINKS twinfuse_network twinfuse_ops twinfuse_base)
