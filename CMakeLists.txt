cmake_minimum_required(VERSION 3.24)
project(ringtable LANGUAGES CXX)

option(RINGTABLE_WERROR "Treat warnings as errors" OFF)
option(RINGTABLE_NATIVE_TESTS "Build tests/native instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(options INTERFACE)
target_include_directories(options INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(options INTERFACE Threads::Threads)
# No implicit fused multiply-add, so that every instruction set gives the same bits.
target_compile_options(options INTERFACE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno
                                         $<$<BOOL:${RINGTABLE_WERROR}>:-Werror>)

# A file's name says how it is built: bind_*.cpp sees Python, and *.isa.cpp is built once per instruction set.
file(GLOB_RECURSE core CONFIGURE_DEPENDS shm/*.cpp collectives/*.cpp tables/*.cpp)
set(bindings ${core})
set(kernels ${core})
list(FILTER bindings INCLUDE REGEX "/bind_[^/]*$")
list(FILTER kernels INCLUDE REGEX "\\.isa\\.cpp$")
list(REMOVE_ITEM core ${bindings} ${kernels})

add_library(core OBJECT ${core})
target_link_libraries(core PUBLIC options)
set(objects core)

function(add_instruction_set name)
  add_library(${name} OBJECT ${kernels})
  target_link_libraries(${name} PRIVATE options)
  target_compile_definitions(${name} PRIVATE RT_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  set(objects ${objects} ${name} PARENT_SCOPE)
endfunction()

# Narrowest first: the linker keeps the first copy of an inline function, and that copy must run everywhere.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mprfchw)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi2 -mprfchw
                      -mprefer-vector-width=512)
endif()

if(RINGTABLE_NATIVE_TESTS)
  enable_testing()
  file(GLOB tests CONFIGURE_DEPENDS tests/native/*_test.cpp)
  foreach(source ${tests})
    cmake_path(GET source STEM name)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE options ${objects})
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300)
  endforeach()
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${bindings})
target_link_libraries(_native PRIVATE options ${objects})
nanobind_add_stub(stub MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
install(TARGETS _native LIBRARY DESTINATION ringtable)
install(FILES ${PROJECT_BINARY_DIR}/_native.pyi DESTINATION ringtable)
