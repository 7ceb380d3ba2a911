cmake_minimum_required(VERSION 3.22)
project(Poseidon VERSION 0.1.0 LANGUAGES NONE)

option(POSEIDON_TESTS "Build the tests" OFF)
option(POSEIDON_BENCH "Build the benchmarks" OFF)
option(POSEIDON_PYTHON "Build the Python extension, as `pip install` does" OFF)
option(POSEIDON_WERROR "Treat the compiler's warnings as errors" OFF)
set(POSEIDON_SANITIZE OFF CACHE STRING "ON for AddressSanitizer and UBSan, or thread for ThreadSanitizer")
set(POSEIDON_CUDA AUTO CACHE STRING "Build for GPUs: ON, OFF, or AUTO for where CUDA and NCCL are found")

include(cmake/Missing.cmake)
enable_language(CXX)
include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

set(public_headers ${PROJECT_SOURCE_DIR}/core/include ${PROJECT_SOURCE_DIR}/runtime/include)

# What the launcher shares with the library. It needs neither MPI nor oneDNN.
file(GLOB common_sources CONFIGURE_DEPENDS core/settings/*.cc core/keeper/*.cc)
add_library(poseidon_common STATIC ${common_sources})
target_include_directories(poseidon_common PUBLIC ${PROJECT_SOURCE_DIR} ${public_headers})
target_link_libraries(poseidon_common PUBLIC
  Threads::Threads ZLIB::ZLIB fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
target_compile_definitions(poseidon_common PUBLIC POSEIDON_VERSION="${PROJECT_VERSION}")

# The library's code is compiled once. Users link the shared library, which exports the public API alone; tests and
# benchmarks link these objects, to reach what is private.
add_library(poseidon_objects OBJECT)
target_link_libraries(poseidon_objects PUBLIC poseidon_common MPI::MPI_CXX OpenMP::OpenMP_CXX onednn PkgConfig::xxhash
  ${CMAKE_DL_LIBS})
file(STRINGS core/settings/scheme_list.h scheme_list REGEX "^#define")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS core/settings/scheme_list.h)
string(REGEX MATCHALL "[a-z][a-z0-9_]*\\)" schemes "${scheme_list}")
string(REPLACE ")" "" schemes "${schemes}")
foreach(part core/base core/math core/code core/transport core/scheme core/device core/gpu ${schemes} runtime)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${part}/*.cc)
  target_sources(poseidon_objects PRIVATE ${sources})
endforeach()
# In a unity build, GCC warns of a name that this file shadows.
set_source_files_properties(core/settings/config_toml.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(poseidon SHARED)
add_library(Poseidon::poseidon ALIAS poseidon)
target_link_libraries(poseidon PRIVATE poseidon_objects)
target_include_directories(poseidon INTERFACE "$<BUILD_INTERFACE:${public_headers}>")
target_compile_features(poseidon INTERFACE cxx_std_20)
set_target_properties(poseidon PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

add_executable(ps_server server/main.cc)
target_link_libraries(ps_server PRIVATE poseidon CLI11::CLI11 MPI::MPI_CXX)
target_compile_definitions(ps_server PRIVATE POSEIDON_VERSION="${PROJECT_VERSION}")
optimise_lightly(ps_server)

if(with_cuda)
  add_subdirectory(core/cuda)
endif()
add_subdirectory(launcher)
add_subdirectory(predict)
add_subdirectory(worker)
if(POSEIDON_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/Install.cmake)

if(POSEIDON_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(POSEIDON_BENCH)
  add_subdirectory(bench/programs)
endif()
