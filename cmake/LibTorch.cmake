# Finds LibTorch, and defines tensortap::libtorch and TENSORTAP_TORCH_VERSION. A missing LibTorch is
# an error unless _tensortap_torch_is_optional is set. The installed package uses this file too.
#
# Torch's own package config is not loaded: for a CUDA build of torch it demands the CUDA toolkit,
# and we need only the device-independent libraries.

if(TARGET tensortap::libtorch)
  return()
endif()

set(_hints ${TENSORTAP_TORCH_ROOT} ${TORCH_INSTALL_PREFIX})
if(Torch_DIR)
  list(APPEND _hints "${Torch_DIR}/../../..")
endif()
foreach(_prefix IN LISTS CMAKE_PREFIX_PATH)
  # torch.utils.cmake_prefix_path is <root>/share/cmake.
  list(APPEND _hints "${_prefix}" "${_prefix}/../..")
endforeach()

find_path(TENSORTAP_TORCH_INCLUDE ATen/ATen.h HINTS ${_hints} PATH_SUFFIXES include NO_CACHE)
if(NOT TENSORTAP_TORCH_INCLUDE AND _tensortap_torch_is_optional)
  return()
elseif(NOT TENSORTAP_TORCH_INCLUDE)
  message(FATAL_ERROR "tensortap needs LibTorch 2.11 or later. Name its folder:\n"
                      "  cmake -DCMAKE_PREFIX_PATH=/path/to/libtorch ...")
endif()
get_filename_component(TENSORTAP_TORCH_PREFIX "${TENSORTAP_TORCH_INCLUDE}" DIRECTORY)
find_library(TENSORTAP_C10 c10 HINTS "${TENSORTAP_TORCH_PREFIX}/lib" NO_CACHE REQUIRED)
find_library(TENSORTAP_TORCH_CPU torch_cpu HINTS "${TENSORTAP_TORCH_PREFIX}/lib" NO_CACHE REQUIRED)

set(_header "${TENSORTAP_TORCH_INCLUDE}/torch/headeronly/version.h")
set(TENSORTAP_TORCH_VERSION 0)
if(EXISTS "${_header}")
  file(STRINGS "${_header}" _parts REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" _parts "${_parts}")
  list(JOIN _parts . TENSORTAP_TORCH_VERSION)
endif()
if(TENSORTAP_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "tensortap needs torch 2.11 or later, and the one in "
                      "${TENSORTAP_TORCH_PREFIX} is older. Run:\n  pip install --upgrade torch")
endif()

add_library(tensortap::libtorch INTERFACE IMPORTED GLOBAL)
target_include_directories(tensortap::libtorch INTERFACE
  "${TENSORTAP_TORCH_INCLUDE}" "${TENSORTAP_TORCH_INCLUDE}/torch/csrc/api/include")
target_link_libraries(tensortap::libtorch INTERFACE "${TENSORTAP_TORCH_CPU}" "${TENSORTAP_C10}")
