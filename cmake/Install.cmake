# Every path in the install is relative to its prefix, so the prefix can be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Poseidon)

install(TARGETS poseidon EXPORT PoseidonTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS psd_worker ps_server psd_run ps_master psd_predict poseidon_bind)
foreach(folder IN LISTS public_headers)
  install(DIRECTORY ${folder}/poseidon TYPE INCLUDE)
endforeach()

# An MPI or a oneDNN from outside the system's folders is still found after the install.
set_target_properties(poseidon psd_worker ps_server psd_run ps_master psd_predict PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

configure_package_config_file(cmake/PoseidonConfig.cmake.in package/PoseidonConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(package/PoseidonConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT PoseidonTargets NAMESPACE Poseidon:: DESTINATION ${package_dir})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
