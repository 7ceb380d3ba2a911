# A project of its own, built against an installed Poseidon:
#
#   cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build-example
#   mpirun -np 4 build-example/linear_regression
cmake_minimum_required(VERSION 3.22)
project(LinearRegression LANGUAGES CXX)

find_package(Poseidon 0.1 REQUIRED)

add_executable(linear_regression linear_regression.cc)
target_link_libraries(linear_regression PRIVATE Poseidon::poseidon)
