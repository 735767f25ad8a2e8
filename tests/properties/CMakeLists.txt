add_library(test_properties STATIC random_spec.cpp seed_check.cpp sweep.cpp sweep_log.cpp worker.cpp)
target_include_directories(test_properties PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_properties PUBLIC twinfuse_static twinfuse_base twinfuse_ops twinfuse_network
  PRIVATE test_random_network nlohmann_json::nlohmann_json)
target_compile_options(test_properties PRIVATE -O1)
twinfuse_warnings(test_properties)

twinfuse_test(properties SOURCES properties_test.cpp LINKS test_properties)
# A program of its own, because it forks, which is unsafe once other tests have started threads.
twinfuse_test(sweep SOURCES sweep_test.cpp LINKS test_properties)

if(TWINFUSE_PROGRAMS)
  add_executable(twinfuse-sweep sweep_main.cpp)
  target_link_libraries(twinfuse-sweep PRIVATE test_properties Boost::program_options)
  target_compile_options(twinfuse-sweep PRIVATE -O1)
  twinfuse_warnings(twinfuse-sweep)
endif()
