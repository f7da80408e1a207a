cmake_minimum_required(VERSION 3.22)
project(tensortap VERSION 0.1.0 LANGUAGES CXX)

option(TENSORTAP_PYTHON "Build the Python modules" OFF)
option(TENSORTAP_TESTS "Build the tests and benchmarks" OFF)
set(TENSORTAP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Settings.cmake)
if(TENSORTAP_PYTHON)
  include(cmake/UsersTorch.cmake)
endif()
include(cmake/LibTorch.cmake)
include(cmake/Protobuf.cmake)

add_subdirectory(csrc/tensortap)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()

if(TENSORTAP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(benchmarks/libtorch)
endif()
