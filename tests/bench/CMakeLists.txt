if(NOT TARGET twinfuse_kernel_shares)
  return()
endif()

twinfuse_test(bench SOURCES kernel_shares_test.cpp
  LINKS twinfuse_kernel_shares test_lab twinfuse_native twinfuse_gpu nlohmann_json::nlohmann_json)
