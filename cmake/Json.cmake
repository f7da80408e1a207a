# Finds nlohmann/json, or else fetches a pinned release of its one header. Defines the target
# tensortap_json, which only the build needs.

option(TENSORTAP_FETCH_JSON "Fetch a pinned nlohmann/json even if one is installed" OFF)
set(TENSORTAP_JSON_URL "https://github.com/nlohmann/json/releases/download/v3.11.3/json.hpp"
    CACHE STRING "Where json.hpp comes from; file:// works")
set(_sha256 9bea4c8066ef4a1c206b2be5a36302f8926f7fdc6087af5d20b417d0cf103ea6)

add_library(tensortap_json INTERFACE)
if(NOT TENSORTAP_FETCH_JSON)
  find_package(nlohmann_json 3.9 CONFIG QUIET)
endif()
if(NOT TENSORTAP_FETCH_JSON AND TARGET nlohmann_json::nlohmann_json)
  target_link_libraries(tensortap_json INTERFACE nlohmann_json::nlohmann_json)
  return()
endif()

set(_header "${PROJECT_BINARY_DIR}/json/nlohmann/json.hpp")
if(NOT EXISTS "${_header}")
  message(STATUS "Fetching nlohmann/json")
  file(DOWNLOAD "${TENSORTAP_JSON_URL}" "${_header}.part" STATUS _status INACTIVITY_TIMEOUT 30)
  file(SHA256 "${_header}.part" _found)
  if(NOT _found STREQUAL _sha256)
    message(FATAL_ERROR
      "tensortap needs nlohmann/json. None is installed, and its pinned header could not be "
      "fetched. Run this, or the like for your system, and try again:\n"
      "  sudo apt-get install nlohmann-json3-dev")
  endif()
  file(RENAME "${_header}.part" "${_header}")
endif()
target_include_directories(tensortap_json SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/json")
