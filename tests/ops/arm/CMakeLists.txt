cmake_minimum_required(VERSION 3.18)
project(compare LANGUAGES CXX)

find_package(OpenMP REQUIRED)
add_executable(compare compare.cpp)
include(../../../csrc/kernels.cmake)
add_kernels(compare)
