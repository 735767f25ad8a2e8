find_package(GTest REQUIRED)
include(GoogleTest)

# twinfuse_test(NAME SOURCES ... LINKS target ...) makes the test program NAME_test.
function(twinfuse_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${arg_LINKS} GTest::gmock GTest::gtest GTest::gtest_main)
  # Test bodies are slow to optimize and quick to run.
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:$<IF:$<BOOL:${TWINFUSE_SANITIZE}>,-O0,-O1>>)
  twinfuse_warnings(${name}_test)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES ENVIRONMENT TWINFUSE_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
