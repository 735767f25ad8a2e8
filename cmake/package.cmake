# What is installed, the files that find_package and pkg-config read, and the CPack archive.
include(CMakePackageConfigHelpers)

install(TARGETS twinfuse twinfuse_c EXPORT twinfuse)
install(DIRECTORY include/twinfuse TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
foreach(target twinfuse_fusedops twinfuse-cli twinfuse-train)
  if(TARGET ${target})
    install(TARGETS ${target})
  endif()
endforeach()
file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
if(TARGET twinfuse_fusedops)
  configure_file(tools/shim/twinfuse-shim-front.in twinfuse-shim-front @ONLY)
  install(PROGRAMS ${PROJECT_BINARY_DIR}/twinfuse-shim-front TYPE BIN)
endif()
if(TARGET twinfuse-cli)
  set_target_properties(twinfuse-cli PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
endif()

set(folder ${CMAKE_INSTALL_LIBDIR}/cmake/twinfuse)
install(EXPORT twinfuse NAMESPACE twinfuse:: FILE twinfuseConfig.cmake DESTINATION ${folder})
# A later version serves every program that was written for an earlier one.
write_basic_package_version_file(twinfuseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/twinfuseConfigVersion.cmake DESTINATION ${folder})

# Its paths start from the file itself, so an unpacked archive works anywhere.
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/twinfuse.pc.in twinfuse.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/twinfuse.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_PACKAGE_FILE_NAME twinfuse-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
