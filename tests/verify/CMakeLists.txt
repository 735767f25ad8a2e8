twinfuse_test(verify
  SOURCES check_layer_test.cpp doctor_test.cpp replay_test.cpp run_layer_test.cpp
  LINKS test_support nlohmann_json::nlohmann_json)
