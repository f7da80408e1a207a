find_package(Catch2 REQUIRED)
add_library(test_main STATIC main.cpp)
target_include_directories(test_main PUBLIC .)
target_link_libraries(test_main PUBLIC Catch2::Catch2)

# tensortap_test(<name> SOURCES ... LIBRARIES ...) makes the Catch2 program test_<name>.
function(tensortap_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(test_${name} ${arg_SOURCES})
  target_link_libraries(test_${name} PRIVATE test_main ${arg_LIBRARIES})
  # Torch's headers define a CHECK of their own, so they must not follow another file's Catch2.
  if(NOT CMAKE_CURRENT_SOURCE_DIR MATCHES "torch$")
    tensortap_compile_as_one(test_${name})
  endif()
  # Optimizing Catch2's macros takes longer than running the tests.
  target_compile_options(test_${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

add_subdirectory(../mock_gpu "${tensortap_BINARY_DIR}/tests/mock_gpu")

set(parts base stats store recorder)
if(TENSORTAP_WITH_TORCH)
  list(APPEND parts torch libtorch)
endif()
foreach(part IN LISTS parts)
  add_subdirectory(${part})
endforeach()
