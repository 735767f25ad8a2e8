# twinfuse_fuzzer(NAME SOURCES ... [LINKS target ...]) makes the program NAME_fuzzer from NAME_fuzzer.cpp and the
# project's SOURCES, which are compiled again with coverage. Without sanitizers it only tells clang-tidy the flags.
function(twinfuse_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  set(target ${name}_fuzzer)
  if(TWINFUSE_SANITIZE)
    list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
    add_executable(${target} ${target}.cpp ${arg_SOURCES})
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers ${target})
    add_test(NAME Fuzz.${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/run.py
      --programs ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} --keep ${PROJECT_BINARY_DIR}/fuzz --runs 50000 ${name})
  else()
    add_library(${target} OBJECT EXCLUDE_FROM_ALL ${target}.cpp)
  endif()
  target_link_libraries(${target} PRIVATE fuzz_harness ${arg_LINKS})
  twinfuse_warnings(${target})
endfunction()

if(TWINFUSE_SANITIZE)
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  add_custom_target(fuzzers)
endif()

add_library(fuzz_harness OBJECT EXCLUDE_FROM_ALL harness.cpp)
target_include_directories(fuzz_harness PUBLIC
  ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/tests)
twinfuse_warnings(fuzz_harness)
add_library(fuzz_number_mutator OBJECT EXCLUDE_FROM_ALL number_mutator.cpp)
twinfuse_warnings(fuzz_number_mutator)

get_target_property(network twinfuse_network SOURCES)
list(TRANSFORM network PREPEND src/network/)
twinfuse_fuzzer(spec SOURCES src/base/tensor.cpp src/base/text.cpp ${network} LINKS fuzz_number_mutator twinfuse_ops)
twinfuse_fuzzer(safetensors
  SOURCES src/base/tensor.cpp src/base/text.cpp src/io/atomic_file.cpp src/io/header.cpp src/io/host_tensor.cpp src/io/tensor_file.cpp
  LINKS fuzz_number_mutator nlohmann_json::nlohmann_json)
twinfuse_fuzzer(plan_cache SOURCES compat/select/plan_store.cpp LINKS fuzz_number_mutator nlohmann_json::nlohmann_json)

if(NOT TARGET twinfuse_train_data)
  return()
endif()
find_package(ZLIB REQUIRED)
set(shared train_demo/data/input_file.cpp train_demo/data/names.cpp)
twinfuse_fuzzer(idx SOURCES train_demo/data/idx.cpp ${shared} LINKS ZLIB::ZLIB)
twinfuse_fuzzer(cifar SOURCES train_demo/data/cifar.cpp ${shared} LINKS ZLIB::ZLIB nlohmann_json::nlohmann_json)
twinfuse_fuzzer(exif SOURCES train_demo/data/geometry.cpp)
