# The module that core/device/driver.cc loads. Nothing links it, so only a process that uses a GPU needs NVIDIA's libraries.

# The tests link these same objects with doubles of those libraries.
add_library(cuda_host_code OBJECT communicator.cc module.cc products.cc ../math/tensor_view.cc)
target_include_directories(cuda_host_code PUBLIC ${PROJECT_SOURCE_DIR} ${public_headers})
target_include_directories(cuda_host_code SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_compile_definitions(cuda_host_code PRIVATE POSEIDON_VERSION="${PROJECT_VERSION}")
target_link_libraries(cuda_host_code PUBLIC fmt::fmt-header-only)

set(kernels code_kernels.cu kernels.cu)
add_library(poseidon_cuda SHARED blas.cc ${kernels})
target_link_libraries(poseidon_cuda PRIVATE cuda_host_code ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
target_link_options(poseidon_cuda PRIVATE LINKER:--no-undefined)
# Without fused multiply-adds, as on the host.
set_property(SOURCE ${kernels} PROPERTY COMPILE_OPTIONS --fmad=false $<$<BOOL:${POSEIDON_WERROR}>:--Werror=all-warnings>)
set_target_properties(poseidon_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static INSTALL_RPATH_USE_LINK_PATH ON
  UNITY_BUILD OFF)
# cuBLAS is loaded by name. Where no framework has brought its own, that of this toolkit is found.
set_property(TARGET poseidon_cuda APPEND PROPERTY BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
set_property(TARGET poseidon_cuda APPEND PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set_property(SOURCE ${kernels} APPEND PROPERTY COMPILE_OPTIONS -arch=all-major)
endif()
add_dependencies(poseidon poseidon_cuda)
install(TARGETS poseidon_cuda)
