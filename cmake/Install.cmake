# Installs the C++ libraries, the headers behind <tensortap/tensortap.h>, and the package config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME libtorch)

get_property(_libraries GLOBAL PROPERTY tensortap_libraries)
install(TARGETS tensortap tensortap_no_interception ${_libraries} EXPORT tensortap)

set(_headers
  tensortap.h base/error.h base/finding.h base/mode.h base/options.h torch/keyed_tensor.h
  libtorch/calls.h libtorch/flatten.h libtorch/hook.h libtorch/module_hooks.h
  libtorch/trial.h)
foreach(_header IN LISTS _headers)
  get_filename_component(_folder "${_header}" DIRECTORY)
  install(FILES "csrc/tensortap/${_header}" DESTINATION "include/tensortap/${_folder}")
endforeach()

set(_destination "${CMAKE_INSTALL_LIBDIR}/cmake/tensortap")
set(_config "${PROJECT_BINARY_DIR}/package/tensortapConfig")
configure_file(cmake/tensortapConfig.cmake.in "${_config}.cmake" @ONLY)
write_basic_package_version_file("${_config}Version.cmake" COMPATIBILITY SameMajorVersion)
install(FILES "${_config}.cmake" "${_config}Version.cmake" cmake/LibTorch.cmake
        DESTINATION "${_destination}")
install(EXPORT tensortap NAMESPACE tensortap:: FILE tensortapTargets.cmake
        DESTINATION "${_destination}")
