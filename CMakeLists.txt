cmake_minimum_required(VERSION 3.22)
project(tensortap VERSION 0.1.0 LANGUAGES CXX)

option(TENSORTAP_PYTHON "Build the Python modules" OFF)
option(TENSORTAP_TESTS "Build the tests and benchmarks" OFF)
option(TENSORTAP_UNITY "Compile the files of each library as one, which is much faster" ON)
option(TENSORTAP_BUNDLE "Copy protobuf, PCRE2 and zstd into the Python package" ON)
set(TENSORTAP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

# The core (base, stats, store and recorder) builds and passes its tests without torch. Any other
# build is meant to record a model, so a missing torch is an error there.
set(_default ON)
if(TENSORTAP_TESTS AND PROJECT_IS_TOP_LEVEL)
  set(_default AUTO)
endif()
set(TENSORTAP_TORCH ${_default} CACHE STRING
    "Build the parts that need torch: ON, OFF, or AUTO to build them if torch is found")

include(cmake/Settings.cmake)
if(TENSORTAP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(cmake/ChooseTorch.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(csrc/tensortap)
if(PROJECT_IS_TOP_LEVEL AND TENSORTAP_WITH_TORCH)
  include(cmake/Install.cmake)
endif()

if(TENSORTAP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)
  add_subdirectory(benchmarks/scale EXCLUDE_FROM_ALL)
  if(TENSORTAP_WITH_TORCH)
    add_subdirectory(benchmarks/kernels)
    add_subdirectory(benchmarks/libtorch)
  endif()
endif()
