# Defines the library tensortap_cuda, if there is an nvcc that can build it.
#
# nvcc runs as a custom command: enabling CMake's CUDA language would oblige every project that
# adds this one to enable it too.

option(TENSORTAP_CUDA "Build the CUDA kernels if nvcc is found" ON)

function(tensortap_cuda_library source)
  if(NOT TENSORTAP_CUDA)
    return()
  endif()
  find_program(TENSORTAP_NVCC nvcc
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT TENSORTAP_NVCC)
    message(STATUS "tensortap: no nvcc, so GPU tensors will be reduced by ATen ops")
    return()
  endif()

  # An nvcc may be too old for C++20, or refuse this host compiler.
  set(nvcc "${TENSORTAP_NVCC}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20)
  set(probe "${CMAKE_CURRENT_BINARY_DIR}/probe")
  if(NOT TENSORTAP_CUDA_PROBED STREQUAL "${nvcc}")
    file(WRITE "${probe}.cu" "#include <cmath>\n#include <span>\n__global__ void probe() {}\n")
    execute_process(COMMAND ${nvcc} -v -c "${probe}.cu" -o "${probe}.o"
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    # nvcc may be a wrapper script, so only its own log tells where the toolkit is.
    string(REGEX MATCH "#\\$ TOP=([^\n]*)" top "${log}")
    set(top "${CMAKE_MATCH_1}")
    unset(TENSORTAP_CUDART CACHE)
    find_library(TENSORTAP_CUDART cudart_static HINTS "${top}" PATH_SUFFIXES lib64 lib)
    if(failed OR NOT TENSORTAP_CUDART)
      file(WRITE "${probe}.log" "${log}")
      message(WARNING "tensortap: ${TENSORTAP_NVCC} cannot compile C++20 with this compiler, or "
        "has no static runtime (see ${probe}.log), so GPU tensors will be reduced by ATen ops. "
        "For the fused kernels, name CUDA 12 or later: -DTENSORTAP_NVCC=/path/to/nvcc")
      return()
    endif()
    set(TENSORTAP_CUDA_PROBED "${nvcc}" CACHE INTERNAL "")
  endif()

  # The driver compiles the PTX for any other GPU from Turing on.
  set(targets -gencode arch=compute_75,code=compute_75)
  execute_process(COMMAND "${TENSORTAP_NVCC}" --list-gpu-code OUTPUT_VARIABLE known)
  foreach(sm 80 90 100)
    if(known MATCHES "sm_${sm}\n")
      list(APPEND targets -gencode arch=compute_${sm},code=sm_${sm})
    endif()
  endforeach()

  set(object "${CMAKE_CURRENT_BINARY_DIR}/cuda_kernels.o")
  add_custom_command(OUTPUT "${object}"
    COMMAND ${nvcc} -O3 ${targets} -Xcompiler -fPIC "-I${tensortap_SOURCE_DIR}/csrc"
            -MD -MF "${object}.d" -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
    DEPENDS "${source}"
    DEPFILE "${object}.d"
    COMMENT "Building the CUDA kernels"
    VERBATIM)
  tensortap_library(cuda "${object}")
  set_target_properties(tensortap_cuda PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(tensortap_cuda
    PUBLIC tensortap_stats PRIVATE "${TENSORTAP_CUDART}" Threads::Threads ${CMAKE_DL_LIBS} rt)
endfunction()
