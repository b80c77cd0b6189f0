cmake_minimum_required(VERSION 3.18)
project(foredraft LANGUAGES CXX)

# The last component is set, and STABLE_ABI takes effect, only where tools/wheels asks for the stable ABI.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE STABLE_ABI csrc/bindings.cpp csrc/grids.cpp)
include(csrc/kernels.cmake)
add_kernels(_native)

install(TARGETS _native LIBRARY DESTINATION foredraft/ops)
