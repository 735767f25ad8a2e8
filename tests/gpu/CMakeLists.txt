if(TWINFUSE_HAS_CUDA)
  twinfuse_test(gpu SOURCES conversion_test.cpp device_test.cpp fusion_test.cpp green_context_test.cpp
      halo_layout_test.cpp hardware_test.cpp overlap_test.cpp
    LINKS test_support twinfuse_gpu twinfuse_native)
endif()
