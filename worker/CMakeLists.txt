# The built-in models are ordinary model files, compiled in as text.
foreach(model cnn mlp)
  file(READ models/${model}.toml ${model}_text)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS models/${model}.toml)
endforeach()
configure_file(built_in_models.h.in built_in_models.h @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(trainer STATIC ${sources})
target_include_directories(trainer PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${PROJECT_BINARY_DIR})
target_link_libraries(trainer PUBLIC poseidon fmt::fmt PRIVATE
  CLI11::CLI11 OpenMP::OpenMP_CXX ZLIB::ZLIB nlohmann_json::nlohmann_json onednn tomlplusplus::tomlplusplus)
set_source_files_properties(options.cc PROPERTIES COMPILE_DEFINITIONS PSD_WORKER_VERSION="${PROJECT_VERSION}")
# Its max_file_bytes would clash with dataset.cc's.
set_source_files_properties(network/model_file.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(psd_worker main.cc)
target_link_libraries(psd_worker PRIVATE trainer)
