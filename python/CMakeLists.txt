execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
if(SKBUILD_SABI_VERSION)
  # One extension serves every Python. What differs between them is in the package nanobind-backend.
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend ${sources})
else()
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS ${sources})
  # nanobind's own sources do not survive a unity build, or our warnings.
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF COMPILE_OPTIONS -fno-strict-aliasing)
endif()
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_native PRIVATE poseidon PkgConfig::xxhash)
target_compile_definitions(_native PRIVATE POSEIDON_VERSION="${PROJECT_VERSION}")
nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)

# A wheel cannot hold links, so there the library is one file. The package's folder is the install's prefix.
if(SKBUILD)
  set_property(TARGET poseidon PROPERTY VERSION)
  set_property(TARGET poseidon PROPERTY SOVERSION)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  # An RPATH, unlike a RUNPATH, leaves the interpreter's own in force. conda's PyTorch needs conda's libstdc++.
  target_link_options(_native PRIVATE LINKER:--disable-new-dtags)
  target_link_options(poseidon PRIVATE LINKER:--disable-new-dtags)
  install(TARGETS _native LIBRARY DESTINATION .)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION .)
  install(FILES poseidon_hold.py poseidon_startup.py poseidon_startup.pth DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()
