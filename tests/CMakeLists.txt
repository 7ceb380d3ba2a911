# A test's labels are the parts of `./dev test` that run it, and the target all_LABEL_tests builds them.
find_package(GTest REQUIRED)

add_library(no_gpu OBJECT no_gpu.cc)
target_link_libraries(no_gpu PRIVATE poseidon_common)
set(gpu_program no_gpu)
if(with_cuda)
  add_subdirectory(gpu)
  set(gpu_program cuda_doubles)
endif()

# Tests that need one process.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*/*.cc)
list(FILTER unit_sources EXCLUDE REGEX /unit/launcher/)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE poseidon_objects ${gpu_program} GTest::gmock_main)
add_test(NAME unit COMMAND unit_tests)
set_tests_properties(unit PROPERTIES LABELS "unit;asan" TIMEOUT 1800 ENVIRONMENT OMP_WAIT_POLICY=passive)

file(GLOB launcher_sources CONFIGURE_DEPENDS unit/launcher/*.cc)
add_executable(launcher_tests ${launcher_sources})
target_link_libraries(launcher_tests PRIVATE launcher GTest::gmock_main)
add_test(NAME launcher COMMAND launcher_tests)
set_tests_properties(launcher PROPERTIES LABELS "unit;asan" TIMEOUT 1800)

# One suite for every scheme, under mpirun. Its GPUs are doubles in `mpi_tests`, and real ones in `mpi_gpu_tests`.
file(GLOB mpi_sources CONFIGURE_DEPENDS mpi/*_test.cc mpi/main.cc)
add_library(mpi_suite OBJECT ${mpi_sources})
target_link_libraries(mpi_suite PUBLIC poseidon_objects GTest::gmock)
add_executable(mpi_tests)
target_link_libraries(mpi_tests PRIVATE mpi_suite poseidon_objects ${gpu_program})
if(with_cuda)
  add_executable(mpi_gpu_tests)
  target_link_libraries(mpi_gpu_tests PRIVATE mpi_suite poseidon_objects real_gpu_program poseidon_cuda)
  target_link_options(mpi_gpu_tests PRIVATE LINKER:--no-as-needed)
endif()

function(add_mpi_test name labels program filter workers servers)
  math(EXPR ranks "${workers} + ${servers}")
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe --bind-to none ${ARGN} -np ${ranks}
    $<TARGET_FILE:${program}> --gtest_brief=1 --gtest_filter=${filter})
  # Open MPI never frees much of its own memory, so leaks are left to the unit tests, which run the schemes too.
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" TIMEOUT 1800 ENVIRONMENT
    "POSEIDON_SERVERS=${servers};OMP_NUM_THREADS=1;OMPI_MCA_mpi_yield_when_idle=0;ASAN_OPTIONS=detect_leaks=0")
  # Two mpiruns with one TMPDIR race to make and to remove the session folder that they share.
  set(temporary ${CMAKE_CURRENT_BINARY_DIR}/tmp/${name})
  file(MAKE_DIRECTORY ${temporary})
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT TMPDIR=${temporary})
endfunction()
add_mpi_test(mpi_1_worker "mpi;no-cuda;asan" mpi_tests * 1 1)
add_mpi_test(mpi_2_workers mpi mpi_tests -*Gpu* 2 3)
add_mpi_test(mpi_3_workers_tcp asan mpi_tests -*Gpu* 3 2 --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo)
add_mpi_test(mpi_5_workers mpi mpi_tests -*Gpu* 5 2)
if(with_cuda)
  add_mpi_test(mpi_3_gpu_doubles mpi mpi_tests *Gpu* 3 2)
  add_mpi_test(gpu_schemes "mpi;gpu" mpi_gpu_tests *Gpu* 2 1)
  set_property(TEST gpu_schemes APPEND PROPERTY ENVIRONMENT NCCL_SOCKET_IFNAME=lo)
else()
  add_mpi_test(gpu_schemes "mpi;gpu" mpi_tests *Gpu* 1 0)
endif()
set_tests_properties(gpu_schemes PROPERTIES SKIP_REGULAR_EXPRESSION "there is no GPU here")

# What has threads of ours. ThreadSanitizer cannot see how OpenMP orders its own, so OpenMP gets one thread.
if(POSEIDON_SANITIZE STREQUAL thread)
  add_test(NAME unit_threads COMMAND unit_tests --gtest_filter=TwoEngines.*)
  set_tests_properties(unit_threads PROPERTIES LABELS tsan TIMEOUT 1800 ENVIRONMENT OMP_NUM_THREADS=1)
  string(JOIN : threaded Host*Scheme.* OwnGpuPs/* OwnGpuSfb/* Host*WorkUnderWay* Staleness.NoWorkerLeads*
    Collectives.Broadcast*)
  add_mpi_test(mpi_threads tsan mpi_tests ${threaded}:-*Larger*:*ManySlices*:*/auto:OwnGpu*Random* 2 1 --mca btl self,vader)
  set_property(TEST unit_threads mpi_threads APPEND PROPERTY ENVIRONMENT
    "TSAN_OPTIONS=halt_on_error=1 suppressions='${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp'")
endif()

# The ranks of the jobs that tests/jobs starts and watches from outside.
add_executable(scenario jobs/runtime/scenario.cc)
target_link_libraries(scenario PRIVATE poseidon fmt::fmt)
add_executable(gpu_scenario jobs/runtime/gpu_scenario.cc)
target_link_libraries(gpu_scenario PRIVATE poseidon_objects ${gpu_program})

add_subdirectory(worker)

# GoogleTest's macros take longer to optimise than to run.
optimise_lightly(unit_tests launcher_tests mpi_suite worker_tests scenario gpu_scenario)

add_custom_target(all_unit_tests DEPENDS unit_tests launcher_tests worker_tests)
add_custom_target(all_mpi_tests DEPENDS mpi_tests)
add_custom_target(all_asan_tests DEPENDS unit_tests launcher_tests mpi_tests)
add_custom_target(all_tsan_tests DEPENDS unit_tests mpi_tests)
if(with_cuda)
  add_dependencies(all_unit_tests gpu_driver_tests)
  add_dependencies(all_mpi_tests mpi_gpu_tests)
  add_dependencies(all_asan_tests double_driver_tests)
endif()
add_custom_target(job_programs DEPENDS psd_run ps_master ps_server psd_worker psd_predict scenario gpu_scenario)
