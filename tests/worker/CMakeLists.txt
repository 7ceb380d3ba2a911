add_executable(worker_tests trainer_test.cc)
target_link_libraries(worker_tests PRIVATE trainer GTest::gtest_main)
add_test(NAME worker COMMAND worker_tests)
set_tests_properties(worker PROPERTIES ENVIRONMENT OMP_NUM_THREADS=2)
