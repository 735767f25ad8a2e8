if(TARGET twinfuse-cli)
  twinfuse_test(cli SOURCES cli_test.cpp LINKS twinfuse nlohmann_json::nlohmann_json)
  add_dependencies(cli_test twinfuse-cli)
endif()
