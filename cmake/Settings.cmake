# Compiler settings for our own targets. They do not affect a project that adds ours as a
# subdirectory.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER "")
  endif()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>")

if(TENSORTAP_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${TENSORTAP_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${TENSORTAP_SANITIZE})
endif()

find_package(Threads REQUIRED)

# Most of a file's compile time goes to its headers, so a target's files are compiled as one.
function(tensortap_compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TENSORTAP_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# tensortap_library(<name> <sources>...) makes the static library tensortap_<name>.
function(tensortap_library name)
  add_library(tensortap_${name} STATIC ${ARGN})
  target_compile_features(tensortap_${name} PUBLIC cxx_std_20)
  target_include_directories(tensortap_${name} PUBLIC
    $<BUILD_INTERFACE:${tensortap_SOURCE_DIR}/csrc> $<INSTALL_INTERFACE:include>)
  set_target_properties(tensortap_${name} PROPERTIES EXPORT_NAME ${name})
  tensortap_compile_as_one(tensortap_${name})
  set_property(GLOBAL APPEND PROPERTY tensortap_libraries tensortap_${name})
endfunction()
