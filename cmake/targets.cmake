function(twinfuse_warnings target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -Wno-missing-field-initializers>
    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall>)
  if(TWINFUSE_WERROR)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CXX>:-Werror>
      $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings -Xcompiler=-Werror>)
  endif()
endfunction()

# Makes the include path views/NAME, which holds only a link to the current folder, at `path`.
function(twinfuse_view name path)
  set(link ${PROJECT_BINARY_DIR}/views/${name}/${path})
  get_filename_component(parent ${link} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${link} SYMBOLIC)
endfunction()

# twinfuse_library(FOLDER SOURCES ... [USES folder ...]) makes the static library twinfuse_FOLDER of the current folder.
# It sees only its own view, so "other/file.hpp" compiles only if USES names `other`.
function(twinfuse_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  twinfuse_view(${folder} ${folder})
  set(view ${PROJECT_BINARY_DIR}/views/${folder})
  add_library(twinfuse_${folder} STATIC ${arg_SOURCES})
  target_include_directories(twinfuse_${folder} PUBLIC ${view} ${PROJECT_SOURCE_DIR}/include)
  list(TRANSFORM arg_USES PREPEND twinfuse_)
  target_link_libraries(twinfuse_${folder} PRIVATE ${arg_USES})
  set_target_properties(twinfuse_${folder} PROPERTIES
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  twinfuse_warnings(twinfuse_${folder})
  list(FILTER arg_SOURCES INCLUDE REGEX "\\.cu$")  # The kernels' helpers share names.
  set_property(SOURCE ${arg_SOURCES} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
