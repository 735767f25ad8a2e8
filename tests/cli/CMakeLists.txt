if(TARGET twinfuse-cli)
  twinfuse_test(cli SOURCES cli_test.cpp LINKS twinfuse nlohmann_json::nlohmann_json)
  add_dependencies(cli_test twinfuse-cli)
  # Written without twinfuse, from batch norm's formulas. Never change it: users keep such files.
  configure_file(replay_format_1.safetensors ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/replay_format_1.safetensors COPYONLY)
endif()
