twinfuse_test(conformance
  SOURCES audit_test.cpp calls_test.cpp flat_prologue_test.cpp flat_statistics_test.cpp gram_matrix_test.cpp
          large_means_test.cpp layers_test.cpp ops_test.cpp profile_test.cpp training_test.cpp values_test.cpp
  LINKS test_lab)
