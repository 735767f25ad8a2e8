twinfuse_test(layers SOURCES fusion_test.cpp gradients_test.cpp interface_test.cpp LINKS test_lab)
