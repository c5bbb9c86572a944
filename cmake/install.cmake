# The package is headers and CMake files: a user's build compiles the optional parts, for their GPUs.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package ${CMAKE_INSTALL_DATADIR}/cmake/berth)
configure_package_config_file(cmake/berth-config.cmake.in berth-config.cmake
  INSTALL_DESTINATION ${package} PATH_VARS CMAKE_INSTALL_INCLUDEDIR
  NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(berth-config-version.cmake
  COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)

install(DIRECTORY include/berth TYPE INCLUDE COMPONENT headers)
install(FILES
  ${PROJECT_BINARY_DIR}/berth-config.cmake ${PROJECT_BINARY_DIR}/berth-config-version.cmake
  cmake/targets.cmake cmake/library.cmake cmake/prebuilt.cmake cmake/onednn.cmake
  cmake/cuda.cmake cmake/ranks.cmake cmake/cudnn.cmake cmake/png.cmake
  DESTINATION ${package} COMPONENT headers)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME berth-${PROJECT_VERSION})
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\.git/" "_cache/" "/build/")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
