twinfuse_test(layers SOURCES gradients_test.cpp interface_test.cpp LINKS test_lab)
