if(NOT TWINFUSE_HAS_CUDA)
  return()
endif()

twinfuse_test(legacy SOURCES legacy_test.cpp LINKS test_lab twinfuse_legacy twinfuse_graph twinfuse_gpu)
add_dependencies(legacy_test twinfuse_stand_in_cudnn)
target_compile_definitions(legacy_test PRIVATE TWINFUSE_STAND_IN_CUDNN="$<TARGET_FILE:twinfuse_stand_in_cudnn>")
