twinfuse_test(verify SOURCES check_layer_test.cpp run_layer_test.cpp LINKS twinfuse nlohmann_json::nlohmann_json)
