find_package(GTest REQUIRED)

# Tests that need one process.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cc)
add_executable(unit_tests ${unit_sources})
target_link_libraries(unit_tests PRIVATE poseidon_objects GTest::gmock_main)
add_test(NAME unit COMMAND unit_tests)

add_subdirectory(worker)
