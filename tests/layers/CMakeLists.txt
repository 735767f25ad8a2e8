twinfuse_test(layers
  SOURCES fusion_test.cpp gradients_test.cpp interface_test.cpp overlap_test.cpp two_streams.cpp
  LINKS test_lab)
