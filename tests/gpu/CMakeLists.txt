if(TWINFUSE_HAS_CUDA)
  twinfuse_test(gpu SOURCES device_test.cpp fusion_test.cpp overlap_test.cpp LINKS test_support CUDA::cudart_static)
endif()
