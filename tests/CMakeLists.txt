find_package(GTest REQUIRED)

# Tests that need one process.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cc)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE poseidon_objects launcher GTest::gmock_main)
add_test(NAME unit COMMAND unit_tests)
set_tests_properties(unit PROPERTIES LABELS engine ENVIRONMENT OMP_WAIT_POLICY=passive)

# One suite for every scheme, under mpirun.
file(GLOB mpi_sources CONFIGURE_DEPENDS mpi/*.cc)
add_executable(mpi_tests ${mpi_sources})
target_link_libraries(mpi_tests PRIVATE poseidon_objects GTest::gmock)

function(add_mpi_test name workers servers)
  math(EXPR ranks "${workers} + ${servers}")
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe --bind-to none ${ARGN} -np ${ranks}
    $<TARGET_FILE:mpi_tests> --gtest_brief=1)
  # Open MPI never frees much of its own memory, so leaks are left to the unit tests, which run the schemes too.
  set_tests_properties(${name} PROPERTIES LABELS engine TIMEOUT 600 ENVIRONMENT
    "POSEIDON_SERVERS=${servers};OMP_NUM_THREADS=1;OMPI_MCA_mpi_yield_when_idle=0;ASAN_OPTIONS=detect_leaks=0")
  # Two mpiruns with one TMPDIR race to make and to remove the session folder that they share.
  set(temporary ${CMAKE_CURRENT_BINARY_DIR}/tmp/${name})
  file(MAKE_DIRECTORY ${temporary})
  set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT TMPDIR=${temporary})
endfunction()
add_mpi_test(mpi_1_worker 1 1)
add_mpi_test(mpi_2_workers 2 3)
add_mpi_test(mpi_3_workers_tcp 3 2 --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo)
add_mpi_test(mpi_5_workers 5 2)

# The ranks of the jobs that tests/jobs starts and watches from outside.
add_executable(scenario jobs/scenario.cc)
target_link_libraries(scenario PRIVATE poseidon fmt::fmt)

add_subdirectory(worker)
