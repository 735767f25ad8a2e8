# With TWINFUSE_SANITIZE, every target is built with ASan and UBSan, and a finding ends the program.
if(NOT TWINFUSE_SANITIZE)
  return()
endif()
if(TWINFUSE_HAS_CUDA OR NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "TWINFUSE_SANITIZE needs clang and -DTWINFUSE_CUDA=OFF.")
endif()

# The two checks left out need a C++ runtime, which C programs that link the library lack.
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -O1 -gline-tables-only -fno-omit-frame-pointer)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
# Where Linux randomizes 32 bits of an address, it can load a position-independent program onto the heap of an
# ASan from before clang 17.
add_link_options(${sanitizers} $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
