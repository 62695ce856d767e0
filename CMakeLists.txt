cmake_minimum_required(VERSION 3.20)
project(opstage LANGUAGES CXX)

foreach(link actors device loader include)
  if(NOT IS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/src/opstage/${link}")
    message(FATAL_ERROR "src/opstage/${link} must be a link to a directory. "
                        "Clone again with: git -c core.symlinks=true clone")
  endif()
endforeach()

set(OPSTAGE_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize= takes them")
set(OPSTAGE_EMULATE "" CACHE PATH "A folder that holds SIMDe, to test every instruction set on AVX2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(OPSTAGE_SANITIZE)
  add_compile_options(-fsanitize=${OPSTAGE_SANITIZE} -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${OPSTAGE_SANITIZE})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/src/*.cpp)
list(APPEND sources native/tuned/layers.cpp native/tuned/packing.cpp native/tuned/sets.cpp)
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN opstage ${sources})
target_include_directories(_core PRIVATE native/include native/src native)
target_compile_definitions(_core PRIVATE OPSTAGE_HOST)
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_core PRIVATE Python::NumPy Threads::Threads ${CMAKE_DL_LIBS})

# The kernels are compiled once for each instruction set, and native/tuned/sets.cpp picks one.
function(add_kernels set)
  add_library(${set} OBJECT native/tuned/kernels.cpp)
  set_target_properties(${set} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${set} PRIVATE native)
  target_compile_definitions(${set} PRIVATE OPSTAGE_SET=${set}
                                            OPSTAGE_SET_HEADER="tuned/sets/${set}.hpp")
  target_compile_options(${set} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                                        -ffp-contract=off -fno-math-errno $<$<CONFIG:Release>:-O2>)
  if(OPSTAGE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC before 12.4 misaligns 64-byte vectors on the stack that this check uses (its bug 110027).
    target_compile_options(${set} PRIVATE --param=asan-use-after-return=0)
  endif()
  if(OPSTAGE_EMULATE AND ARGN)
    target_include_directories(${set} SYSTEM PRIVATE tests/tuned/emulation ${OPSTAGE_EMULATE})
    target_compile_definitions(${set} PRIVATE OPSTAGE_EMULATED)
    set_property(SOURCE native/tuned/sets.cpp PROPERTY COMPILE_DEFINITIONS OPSTAGE_EMULATED)
    target_compile_options(${set} PRIVATE -mavx2 -mfma -Wno-psabi)
  else()
    target_compile_options(${set} PRIVATE ${ARGN})
  endif()
  target_link_libraries(_core PRIVATE ${set})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx_vnni -mavx2 -mfma -mavxvnni)
  add_kernels(avx512_vnni ${avx512})
  add_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()

install(TARGETS _core LIBRARY DESTINATION opstage)
