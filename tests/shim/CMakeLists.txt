if(NOT TWINFUSE_HAS_CUDA)
  return()
endif()

add_library(test_shim STATIC cases.cpp fused_call.cpp mistakes.cpp outputs.cpp site.cpp)
target_link_libraries(test_shim PUBLIC test_lab twinfuse_shim twinfuse_gpu)
target_compile_options(test_shim PRIVATE -O1)
twinfuse_warnings(test_shim)

add_executable(shim_client client.cpp)
add_executable(shim_opening_client client.cpp)
target_compile_definitions(shim_opening_client PRIVATE OPENS_CUDNN)
target_link_libraries(shim_opening_client PRIVATE ${CMAKE_DL_LIBS})
add_library(twinfuse_old_cudnn SHARED old_cudnn.cpp)
set_target_properties(twinfuse_old_cudnn PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_options(twinfuse_old_cudnn PRIVATE LINKER:--no-as-needed)
foreach(target shim_client twinfuse_old_cudnn)
  target_link_libraries(${target} PRIVATE twinfuse_stand_in_cudnn)
endforeach()
foreach(target shim_client shim_opening_client twinfuse_old_cudnn)
  target_include_directories(${target} SYSTEM PRIVATE ${TWINFUSE_CUDNN_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  twinfuse_warnings(${target})
endforeach()

twinfuse_test(shim
  SOURCES gpu_test.cpp messages_test.cpp modes_test.cpp packs_test.cpp process_test.cpp results_test.cpp
  LINKS test_shim nlohmann_json::nlohmann_json)
add_dependencies(shim_test shim_client shim_opening_client twinfuse_fusedops twinfuse_old_cudnn)
