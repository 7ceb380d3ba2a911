# Collects the packages that a build lacks, so that one message names them all.

# need(FOUND PACKAGE...): unless the variable FOUND is true, these packages of Debian's are missing.
macro(need found)
  if(NOT ${found})
    list(APPEND missing_packages ${ARGN})
  endif()
endmacro()

function(refuse_missing_packages)
  if(NOT missing_packages)
    return()
  endif()
  list(JOIN missing_packages " " names)
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR " Building Poseidon needs packages that were not found. On Debian or Ubuntu, run:\n"
    "   sudo apt install ${names}\n"
    " Elsewhere, install their counterparts, and name unusual folders in CMAKE_PREFIX_PATH.")
endfunction()

# Nothing can be searched for without a compiler, so then every package is named.
if(NOT CMAKE_CXX_COMPILER)
  # Under pip, CXX names the compiler that Python was built with, whether or not it is installed.
  separate_arguments(named UNIX_COMMAND "$ENV{CXX}")
  find_program(any_compiler NAMES ${named} c++ g++ clang++ icpx nvc++ CC NO_CACHE)
  need(any_compiler g++ libopenmpi-dev openmpi-bin zlib1g-dev libssl-dev libcli11-dev libfmt-dev nlohmann-json3-dev
    libtomlplusplus-dev pkg-config libevent-dev libdnnl-dev libxxhash-dev)
  if(POSEIDON_PYTHON)
    need(any_compiler python3-dev)
  endif()
  refuse_missing_packages()
endif()
