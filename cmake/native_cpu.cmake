# twinfuse_native_cpu(TARGET) compiles for the CPU of the machine that configures.
# -march=native reads alike everywhere, so a build folder or a ccache that moved to another CPU would keep code that
# cannot run there. The seed names the CPU's features in the flags; ccache would see through an unused -D.
function(twinfuse_native_cpu target)
  separate_arguments(rest UNIX_COMMAND "${CMAKE_CXX_COMPILER_ARG1}") # Of CXX="ccache g++".
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${rest} -march=native -dM -E -x c++ /dev/null
    OUTPUT_VARIABLE features COMMAND_ERROR_IS_FATAL ANY)
  string(MD5 cpu "${features}")
  target_compile_options(${target} PRIVATE -march=native -frandom-seed=${cpu})
endfunction()
