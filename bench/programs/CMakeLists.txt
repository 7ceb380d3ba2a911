find_package(benchmark REQUIRED)

add_executable(bench_kernels kernels.cc)
target_link_libraries(bench_kernels PRIVATE poseidon_objects benchmark::benchmark_main)

add_executable(bench_exchange exchange.cc ${PROJECT_SOURCE_DIR}/core/device/driver.cc)
target_link_libraries(bench_exchange PRIVATE poseidon poseidon_common MPI::MPI_CXX ${CMAKE_DL_LIBS})

add_executable(bench_memory memory.cc)
target_include_directories(bench_memory PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(bench_memory PRIVATE poseidon fmt::fmt)

add_executable(bench_scaling scaling.cc)
target_link_libraries(bench_scaling PRIVATE poseidon_objects)

add_executable(bench_relay relay.cc)
target_link_libraries(bench_relay PRIVATE fmt::fmt)
