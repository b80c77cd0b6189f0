cmake_minimum_required(VERSION 3.18)
project(foredraft LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/grids.cpp)
include(csrc/kernels.cmake)
add_kernels(_native)

install(TARGETS _native LIBRARY DESTINATION foredraft/ops)
