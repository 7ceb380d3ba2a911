find_package(benchmark REQUIRED)

add_executable(bench_kernels kernels.cc)
target_link_libraries(bench_kernels PRIVATE poseidon_objects benchmark::benchmark_main)

add_executable(bench_exchange exchange.cc ${PROJECT_SOURCE_DIR}/core/device/driver.cc)
target_link_libraries(bench_exchange PRIVATE poseidon poseidon_common MPI::MPI_CXX ${CMAKE_DL_LIBS})

foreach(name memory scaling)
  add_executable(bench_${name} ${name}.cc)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(bench_${name} PRIVATE poseidon fmt::fmt)
endforeach()
