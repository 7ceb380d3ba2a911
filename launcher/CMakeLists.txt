# It is preloaded into other programs, so it brings neither a C++ library nor a sanitizer's.
add_library(poseidon_bind SHARED preload/admission.cc preload/bind.cc)
target_include_directories(poseidon_bind PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(poseidon_bind PRIVATE -fno-exceptions -fno-sanitize=all)
target_link_options(poseidon_bind PRIVATE -fno-sanitize=all LINKER:--as-needed)
target_link_libraries(poseidon_bind PRIVATE ${CMAKE_DL_LIBS})

file(GLOB sources CONFIGURE_DEPENDS */*.cc)
list(FILTER sources EXCLUDE REGEX "/preload/")
add_library(launcher STATIC ${sources})
target_link_libraries(launcher PUBLIC poseidon_common PRIVATE poseidon_bind CLI11::CLI11 OpenSSL::SSL PkgConfig::libevent)

# Nearly every file includes the JSON library, so one file for all is quicker even after a small change.
set_target_properties(launcher PROPERTIES UNITY_BUILD ON)
optimise_lightly(launcher)

add_executable(psd_run psd_run.cc)
target_link_libraries(psd_run PRIVATE launcher)

add_executable(ps_master ps_master.cc)
target_link_libraries(ps_master PRIVATE launcher)
