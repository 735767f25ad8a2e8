if(NOT TARGET twinfuse-train)
  return()
endif()

twinfuse_test(train_demo
  SOURCES config_file_test.cpp console_test.cpp fixtures.cpp kernels_test.cpp metrics_test.cpp models_test.cpp
    options_test.cpp program.cpp program_test.cpp resume_test.cpp saved_model_test.cpp step_math_test.cpp
    trainer_test.cpp
  LINKS twinfuse_train_demo train_data_fixtures nlohmann_json::nlohmann_json)
add_dependencies(train_demo_test twinfuse-train twinfuse-cli)
configure_file(checkpoint_format_1.safetensors ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} COPYONLY)
get_target_property(has_mpi twinfuse_train_demo TWINFUSE_HAS_MPI)
if(has_mpi)
  target_sources(train_demo_test PRIVATE ranks_test.cpp)
endif()

find_package(Python3 3.10 COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME BenchCompare COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/compare_test.py)
  set_tests_properties(BenchCompare PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/bench)
endif()
