# The compilers and the libraries that wheel.sh installs, and none of this machine's.
cmake_path(SET tools NORMALIZE $ENV{POSEIDON_WHEEL_TOOLS})
set(CMAKE_CXX_COMPILER ${tools}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CUDAToolkit_ROOT ${tools})
set(NCCL_ROOT ${tools})
set(MPI_HOME ${tools})
set(CMAKE_PREFIX_PATH ${tools})
set(CMAKE_LIBRARY_PATH ${tools}/x86_64-conda-linux-gnu/sysroot/usr/lib64)
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)

# The compiled fmt needs a newer libstdc++ than the wheel may ask for.
set(CMAKE_CXX_FLAGS_INIT -DFMT_HEADER_ONLY)

# In the first folder, libstdc++.so is a script that names the oldest shared libstdc++, and after it the compiler's
# archive for what that one lacks. So a process has one C++ runtime, the host's, and exceptions cross its libraries.
foreach(kind EXE MODULE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
    "-L${tools}/oldest/link -Wl,--exclude-libs,libstdc++.a,--as-needed,--allow-shlib-undefined -pthread")
endforeach()
