twinfuse_test(c SOURCES binary_interface_test.cpp calls_test.cpp layers_test.cpp network_test.cpp
  LINKS twinfuse nlohmann_json::nlohmann_json)

add_test(NAME Exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.sh
  $<TARGET_FILE:twinfuse> $<TARGET_FILE:twinfuse_api> $<TARGET_FILE:twinfuse_verify> $<TARGET_FILE:twinfuse_io>
  $<TARGET_FILE:twinfuse_network> $<TARGET_FILE:twinfuse_ops> $<TARGET_FILE:twinfuse_base>)
