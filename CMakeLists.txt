cmake_minimum_required(VERSION 3.18)
project(foredraft LANGUAGES CXX)

option(FOREDRAFT_EMULATE_AVX512 "Compile the 16-lane kernels to AVX2, to test them without AVX-512" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/bindings.cpp csrc/isa_portable.cpp csrc/race.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
# Left to itself, the compiler may fuse a multiply and an add in one tile size and not in another.
target_compile_options(_native PRIVATE -O3 -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE csrc/isa_avx2.cpp csrc/isa_avx512.cpp)
  target_compile_definitions(_native PRIVATE FOREDRAFT_X86)
  set_source_files_properties(csrc/isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  if(FOREDRAFT_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE FOREDRAFT_EMULATE_AVX512)
    set_source_files_properties(csrc/isa_avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  else()
    set_source_files_properties(csrc/isa_avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mfma")
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION foredraft/ops)
