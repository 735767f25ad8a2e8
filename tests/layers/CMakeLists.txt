twinfuse_test(layers
  SOURCES fusion_test.cpp gradient_checks.cpp gradients_test.cpp groups_test.cpp interface_test.cpp
          network_test.cpp op_lists_test.cpp overlap_test.cpp random_networks_test.cpp schedules_test.cpp
          two_streams.cpp
  LINKS test_lab)
configure_file(op_lists.txt ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} COPYONLY)
