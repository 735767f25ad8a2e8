if(NOT TWINFUSE_HAS_CUDA)
  return()
endif()

add_library(twinfuse_stand_in_cudnn SHARED
  classic.cpp descriptors.cpp fused_packs.cpp fused_plans.cpp fused_translate.cpp getters.cpp library.cpp)
target_include_directories(twinfuse_stand_in_cudnn PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(twinfuse_stand_in_cudnn SYSTEM PRIVATE
  ${TWINFUSE_CUDNN_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(twinfuse_stand_in_cudnn PRIVATE twinfuse_reference twinfuse_base twinfuse_ops twinfuse_device)
target_compile_options(twinfuse_stand_in_cudnn PRIVATE -O1)
twinfuse_warnings(twinfuse_stand_in_cudnn)

# The oracle's symbols stay hidden. Its threads outlive dlclose, so the library is never unloaded.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(twinfuse_stand_in_cudnn PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(twinfuse_stand_in_cudnn PROPERTIES LINK_DEPENDS ${exports})
