add_subdirectory(doubles)

# program.h on a real GPU. `cuda_doubles` has the other implementation.
add_library(real_gpu_program STATIC real_program.cc)
target_include_directories(real_gpu_program PUBLIC ${PROJECT_SOURCE_DIR} ${public_headers})
target_link_libraries(real_gpu_program PRIVATE CUDA::cudart_static)

# The driver's own tests need neither MPI nor libposeidon, so they and the module can be copied to a host with a GPU.
add_library(driver_test_objects OBJECT codes_test.cc driver_test.cc nccl_test.cc rebuild_test.cc
  ${PROJECT_SOURCE_DIR}/core/code/quantiser.cc ${PROJECT_SOURCE_DIR}/core/math/split.cc
  ${PROJECT_SOURCE_DIR}/core/math/combine.cc ${PROJECT_SOURCE_DIR}/core/device/driver.cc
  ${PROJECT_SOURCE_DIR}/core/math/tensor_view.cc)
target_include_directories(driver_test_objects PRIVATE ${PROJECT_SOURCE_DIR} ${public_headers})
target_compile_definitions(driver_test_objects PRIVATE POSEIDON_VERSION="${PROJECT_VERSION}")
target_compile_options(driver_test_objects PRIVATE -fopenmp-simd)
optimise_lightly(driver_test_objects)
target_link_libraries(driver_test_objects PUBLIC fmt::fmt-header-only ZLIB::ZLIB GTest::gtest_main ${CMAKE_DL_LIBS})

add_executable(double_driver_tests)
target_link_libraries(double_driver_tests PRIVATE driver_test_objects cuda_doubles)
add_test(NAME double_driver COMMAND double_driver_tests)
set_tests_properties(double_driver PROPERTIES LABELS asan TIMEOUT 300)

add_executable(gpu_driver_tests)
target_link_libraries(gpu_driver_tests PRIVATE driver_test_objects poseidon_cuda real_gpu_program)
target_link_options(gpu_driver_tests PRIVATE LINKER:--no-as-needed)
set_target_properties(gpu_driver_tests PROPERTIES BUILD_RPATH "$ORIGIN" BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME gpu_driver COMMAND gpu_driver_tests)
# CUDA maps memory where AddressSanitizer would keep a gap.
set_tests_properties(gpu_driver PROPERTIES LABELS "unit;gpu" TIMEOUT 300 SKIP_REGULAR_EXPRESSION "There is no GPU to test on"
  ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0)
