add_executable(worker_tests trainer_test.cc)
target_link_libraries(worker_tests PRIVATE trainer GTest::gtest_main)
add_test(NAME worker COMMAND worker_tests)
# Threads that spin while they wait would slow the many tiny kernels a hundredfold on a busy machine.
set_tests_properties(worker PROPERTIES LABELS unit ENVIRONMENT "OMP_NUM_THREADS=2;OMP_WAIT_POLICY=passive")
