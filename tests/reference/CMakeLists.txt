twinfuse_test(reference
  SOURCES
    batch_norm_test.cpp convolution_test.cpp gate_test.cpp gradient_test.cpp host_device_test.cpp op_runner.cpp
    parallel_test.cpp pooling_test.cpp
  LINKS twinfuse_reference twinfuse_base twinfuse_ops twinfuse_device)
