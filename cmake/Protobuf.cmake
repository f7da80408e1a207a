# Finds protobuf, or else builds a pinned release. Defines tensortap_add_proto(), and
# TENSORTAP_PROTOBUF_LIBRARY: the library that was found, or nothing if it is built here.

option(TENSORTAP_FETCH_PROTOBUF "Build a pinned protobuf even if one is installed" OFF)
set(TENSORTAP_PROTOBUF_URL
    "https://github.com/protocolbuffers/protobuf/archive/refs/tags/v3.21.12.tar.gz"
    CACHE STRING "Where the protobuf source comes from; file:// works")
set(_sha256 930c2c3b5ecc6c9c12615cf5ad93f1cd6e12d0aba862b572e076259970ac3a53)

if(NOT TENSORTAP_FETCH_PROTOBUF)
  # A conda torch loads its environment's protobuf, and another copy beside it crashes.
  set(_prefixes "${TENSORTAP_TORCH_PREFIX}" "${TENSORTAP_TORCH_PREFIX}/../../../..")
  find_package(Protobuf CONFIG QUIET PATHS ${_prefixes} NO_DEFAULT_PATH)
  if(NOT Protobuf_FOUND)
    find_package(Protobuf CONFIG QUIET)
  endif()
  if(NOT Protobuf_FOUND)
    # Torch's own folder has protobuf headers and a protoc, but no library to go with them.
    set(_ignored ${CMAKE_IGNORE_PATH})
    if(NOT EXISTS "${TENSORTAP_TORCH_PREFIX}/lib/libprotobuf-lite.so" AND
       NOT TENSORTAP_TORCH_PREFIX STREQUAL "/usr")
      list(APPEND CMAKE_IGNORE_PATH "${TENSORTAP_TORCH_INCLUDE}" "${TENSORTAP_TORCH_PREFIX}/bin")
    endif()
    find_package(Protobuf MODULE QUIET)
    set(CMAKE_IGNORE_PATH ${_ignored})
  endif()
endif()

if(NOT TENSORTAP_FETCH_PROTOBUF AND TARGET protobuf::libprotobuf-lite AND TARGET protobuf::protoc)
  get_target_property(TENSORTAP_PROTOBUF_LIBRARY protobuf::libprotobuf-lite LOCATION)
else()
  set(_archive "${PROJECT_BINARY_DIR}/protobuf.tar.gz")
  set(_source "${PROJECT_BINARY_DIR}/protobuf-3.21.12")
  if(NOT EXISTS "${_source}/CMakeLists.txt")
    message(STATUS "Fetching protobuf, which takes a few minutes to build")
    file(DOWNLOAD "${TENSORTAP_PROTOBUF_URL}" "${_archive}" STATUS _status INACTIVITY_TIMEOUT 30)
    file(SHA256 "${_archive}" _found)
    if(NOT _found STREQUAL _sha256)
      message(FATAL_ERROR
        "tensortap needs protobuf. None is installed, and its pinned source could not be fetched. "
        "Run this, or the like for your system, and try again:\n"
        "  sudo apt-get install libprotobuf-dev protobuf-compiler")
    endif()
    file(ARCHIVE_EXTRACT INPUT "${_archive}" DESTINATION "${PROJECT_BINARY_DIR}")
  endif()

  function(_tensortap_build_protobuf)
    set(CMAKE_POLICY_DEFAULT_CMP0063 NEW)
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(CMAKE_CXX_VISIBILITY_PRESET hidden)
    foreach(part BUILD_TESTS BUILD_SHARED_LIBS INSTALL WITH_ZLIB)
      set(protobuf_${part} OFF)
    endforeach()
    add_subdirectory("${_source}" "${PROJECT_BINARY_DIR}/protobuf" EXCLUDE_FROM_ALL)
    target_compile_options(libprotobuf-lite PRIVATE -w)
    # The compiler runs once, so it is built for a short build, not for speed.
    foreach(target libprotobuf libprotoc protoc)
      target_compile_options(${target} PRIVATE -w -O0)
    endforeach()
  endfunction()
  _tensortap_build_protobuf()
  set(TENSORTAP_PROTOBUF_LIBRARY "")
endif()

# tensortap_add_proto(<target> <name>) compiles proto/<name>.proto into the target.
function(tensortap_add_proto target name)
  set(folder "${tensortap_SOURCE_DIR}/proto")
  set(out "${tensortap_BINARY_DIR}/proto")
  file(MAKE_DIRECTORY "${out}")
  add_custom_command(
    OUTPUT "${out}/${name}.pb.cc" "${out}/${name}.pb.h"
    COMMAND $<TARGET_FILE:protobuf::protoc> "--cpp_out=${out}" -I "${folder}" "${folder}/${name}.proto"
    DEPENDS "${folder}/${name}.proto" protobuf::protoc
    VERBATIM)
  target_sources(${target} PRIVATE "${out}/${name}.pb.cc" "${out}/${name}.pb.h")
  target_include_directories(${target} SYSTEM PRIVATE "${out}")
  if(TENSORTAP_PROTOBUF_LIBRARY)
    target_link_libraries(${target} PRIVATE
      $<BUILD_INTERFACE:protobuf::libprotobuf-lite> $<INSTALL_INTERFACE:${TENSORTAP_PROTOBUF_LIBRARY}>)
  else()
    # Its objects join ours, so that an installed library needs no protobuf.
    target_include_directories(${target} SYSTEM PRIVATE
      $<TARGET_PROPERTY:libprotobuf-lite,INTERFACE_INCLUDE_DIRECTORIES>)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:libprotobuf-lite>)
    add_dependencies(${target} libprotobuf-lite)
  endif()
endfunction()
