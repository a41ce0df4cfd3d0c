cmake_minimum_required(VERSION 3.18)
project(engine_cpu LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "GCC ${CMAKE_CXX_COMPILER_VERSION} is too old for engine's kernels. "
                      "Install GCC 12 or later and name it, as in CXX=g++-12.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native STABLE_ABI module.cpp pool.cpp exchange.cpp dispatch.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# Compiles the kernels once more, for one instruction set. Add them from least to most demanding:
# where two hold the same standard-library function, the linker keeps the first.
function(add_kernels isa)
  add_library(${isa} OBJECT kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE ISA=${isa})
  # The compiler may not fuse or reorder arithmetic: every tile shape must give the same bits.
  target_compile_options(${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${isa}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx_vnni ${AVX2} -mavxvnni)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon_dotprod -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION engine_cpu)
