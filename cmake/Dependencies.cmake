# Finds nlohmann/json, PCRE2, zstd and protobuf. One that is not installed is fetched, in a pinned
# release, and built into our libraries.
#
# Defines the target tensortap_json, and the functions tensortap_add_pcre2, tensortap_add_zstd and
# tensortap_add_proto.

option(TENSORTAP_FETCH_JSON "Fetch a pinned nlohmann/json even if one is installed" OFF)
option(TENSORTAP_FETCH_PCRE2 "Build a pinned PCRE2 even if one is installed" OFF)
option(TENSORTAP_FETCH_ZSTD "Build a pinned zstd even if one is installed" OFF)
option(TENSORTAP_FETCH_PROTOBUF "Build a pinned protobuf even if one is installed" OFF)
set(TENSORTAP_JSON_URL "https://github.com/nlohmann/json/releases/download/v3.11.3/json.hpp"
    CACHE STRING "Where json.hpp comes from; file:// works")
set(TENSORTAP_PCRE2_URL
    "https://github.com/PCRE2Project/pcre2/releases/download/pcre2-10.46/pcre2-10.46.tar.gz"
    CACHE STRING "Where the PCRE2 source comes from; file:// works")
set(TENSORTAP_ZSTD_URL "https://github.com/facebook/zstd/releases/download/v1.5.7/zstd-1.5.7.tar.gz"
    CACHE STRING "Where the zstd source comes from; file:// works")
set(TENSORTAP_PROTOBUF_URL
    "https://github.com/protocolbuffers/protobuf/archive/refs/tags/v3.21.12.tar.gz"
    CACHE STRING "Where the protobuf source comes from; file:// works")

set(_fetched "${PROJECT_BINARY_DIR}/fetched")

# Downloads <url> to <file> in the folder `_fetched`, checks its hash, and unpacks it if it is an
# archive. If that fails, the error tells the user to install the Debian <packages> instead.
function(_tensortap_fetch name url sha256 file packages)
  set(path "${_fetched}/${file}")
  if(EXISTS "${path}")
    return()
  endif()
  message(STATUS "Fetching ${name}")
  file(DOWNLOAD "${url}" "${path}.part" STATUS ignored INACTIVITY_TIMEOUT 30)
  file(SHA256 "${path}.part" found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR
      "tensortap needs ${name}. None is installed, and its pinned release could not be fetched. "
      "Run this, or the like for your system, and try again:\n  sudo apt-get install ${packages}")
  endif()
  if(file MATCHES "\\.tar\\.gz$")
    file(ARCHIVE_EXTRACT INPUT "${path}.part" DESTINATION "${_fetched}")
  endif()
  file(RENAME "${path}.part" "${path}")
endfunction()

# Adds a fetched CMake project, as static libraries with hidden symbols. The other arguments name
# options of that project to turn off.
function(_tensortap_add_fetched folder)
  set(CMAKE_POLICY_DEFAULT_CMP0063 NEW)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_C_VISIBILITY_PRESET hidden)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
  foreach(option BUILD_SHARED_LIBS ${ARGN})
    set(${option} OFF)
  endforeach()
  add_subdirectory("${_fetched}/${folder}" "${_fetched}/${folder}-build" EXCLUDE_FROM_ALL)
endfunction()

# Makes our <target> use the library <found> if it is installed, and else the fetched <built>.
function(_tensortap_use target found built)
  if(TARGET ${found} AND NOT TARGET ${built})
    get_target_property(path ${found} LOCATION)
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:${found}> $<INSTALL_INTERFACE:${path}>)
  else()
    # Its objects go into our library, so that our installed package does not depend on it.
    target_include_directories(${target} SYSTEM PRIVATE
      $<TARGET_PROPERTY:${built},INTERFACE_INCLUDE_DIRECTORIES>)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${built}>)
    add_dependencies(${target} ${built})
  endif()
endfunction()

# nlohmann/json

add_library(tensortap_json INTERFACE)
if(NOT TENSORTAP_FETCH_JSON)
  find_package(nlohmann_json 3.9 CONFIG QUIET)
endif()
if(NOT TENSORTAP_FETCH_JSON AND TARGET nlohmann_json::nlohmann_json)
  target_link_libraries(tensortap_json INTERFACE nlohmann_json::nlohmann_json)
else()
  _tensortap_fetch(nlohmann/json "${TENSORTAP_JSON_URL}"
    9bea4c8066ef4a1c206b2be5a36302f8926f7fdc6087af5d20b417d0cf103ea6
    json/nlohmann/json.hpp nlohmann-json3-dev)
  target_include_directories(tensortap_json SYSTEM INTERFACE "${_fetched}/json")
endif()

# PCRE2. Debian and Ubuntu ship no CMake config for it.

find_path(_tensortap_pcre2_include pcre2.h NO_CACHE)
find_library(_tensortap_pcre2_library pcre2-8 NO_CACHE)
if(NOT TENSORTAP_FETCH_PCRE2 AND _tensortap_pcre2_include AND _tensortap_pcre2_library)
  add_library(tensortap::pcre2 UNKNOWN IMPORTED)
  set_target_properties(tensortap::pcre2 PROPERTIES IMPORTED_LOCATION "${_tensortap_pcre2_library}"
    INTERFACE_INCLUDE_DIRECTORIES "${_tensortap_pcre2_include}")
else()
  _tensortap_fetch(PCRE2 "${TENSORTAP_PCRE2_URL}"
    8d28d7f2c3b970c3a4bf3776bcbb5adfc923183ce74bc8df1ebaad8c1985bd07 pcre2.tar.gz libpcre2-dev)
  _tensortap_add_fetched(pcre2-10.46 PCRE2_BUILD_PCRE2GREP PCRE2_BUILD_TESTS PCRE2_SHOW_REPORT)
endif()

# tensortap_add_pcre2(<target>) lets the target's sources use PCRE2.
function(tensortap_add_pcre2 target)
  target_compile_definitions(${target} PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
  _tensortap_use(${target} tensortap::pcre2 pcre2-8-static)
endfunction()

# zstd. Not every distribution ships its CMake config.

find_path(_tensortap_zstd_include zstd.h NO_CACHE)
find_library(_tensortap_zstd_library zstd NO_CACHE)
if(NOT TENSORTAP_FETCH_ZSTD AND _tensortap_zstd_include AND _tensortap_zstd_library)
  add_library(tensortap::zstd UNKNOWN IMPORTED)
  set_target_properties(tensortap::zstd PROPERTIES IMPORTED_LOCATION "${_tensortap_zstd_library}"
    INTERFACE_INCLUDE_DIRECTORIES "${_tensortap_zstd_include}")
else()
  _tensortap_fetch(zstd "${TENSORTAP_ZSTD_URL}"
    eb33e51f49a15e023950cd7825ca74a4a2b43db8354825ac24fc1b7ee09e6fa3 zstd.tar.gz libzstd-dev)
  _tensortap_add_fetched(zstd-1.5.7/build/cmake ZSTD_BUILD_PROGRAMS ZSTD_BUILD_SHARED
    ZSTD_BUILD_TESTS ZSTD_LEGACY_SUPPORT ZSTD_MULTITHREAD_SUPPORT)
endif()

# tensortap_add_zstd(<target>) lets the target's sources use zstd.
function(tensortap_add_zstd target)
  _tensortap_use(${target} tensortap::zstd libzstd_static)
endfunction()

# protobuf

if(NOT TENSORTAP_FETCH_PROTOBUF)
  if(TENSORTAP_WITH_TORCH)
    # Conda's torch loads the protobuf of its environment, and a second copy would crash it.
    set(_prefixes "${TENSORTAP_TORCH_PREFIX}" "${TENSORTAP_TORCH_PREFIX}/../../../..")
    find_package(Protobuf CONFIG QUIET PATHS ${_prefixes} NO_DEFAULT_PATH)
  endif()
  if(NOT Protobuf_FOUND)
    find_package(Protobuf CONFIG QUIET)
  endif()
  if(NOT Protobuf_FOUND)
    # Torch's own folder has protobuf headers and a protoc, but no library to go with them.
    set(_ignored ${CMAKE_IGNORE_PATH})
    if(TENSORTAP_WITH_TORCH AND NOT TENSORTAP_TORCH_PREFIX STREQUAL "/usr" AND
       NOT EXISTS "${TENSORTAP_TORCH_PREFIX}/lib/libprotobuf-lite.so")
      list(APPEND CMAKE_IGNORE_PATH "${TENSORTAP_TORCH_INCLUDE}" "${TENSORTAP_TORCH_PREFIX}/bin")
    endif()
    find_package(Protobuf MODULE QUIET)
    set(CMAKE_IGNORE_PATH ${_ignored})
  endif()
endif()
if(TENSORTAP_FETCH_PROTOBUF OR NOT TARGET protobuf::libprotobuf-lite OR NOT TARGET protobuf::protoc)
  _tensortap_fetch(protobuf "${TENSORTAP_PROTOBUF_URL}"
    930c2c3b5ecc6c9c12615cf5ad93f1cd6e12d0aba862b572e076259970ac3a53
    protobuf.tar.gz "libprotobuf-dev protobuf-compiler")
  message(STATUS "Building protobuf will take a few minutes")
  _tensortap_add_fetched(protobuf-3.21.12
    protobuf_BUILD_TESTS protobuf_BUILD_SHARED_LIBS protobuf_INSTALL protobuf_WITH_ZLIB)
  target_compile_options(libprotobuf-lite PRIVATE -w)
  # protoc runs only a few times, so optimizing it would cost more time than it saves.
  foreach(_target libprotobuf libprotoc protoc)
    target_compile_options(${_target} PRIVATE -w -O0)
  endforeach()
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
  _tensortap_use(${target} protobuf::libprotobuf-lite libprotobuf-lite)
endfunction()
