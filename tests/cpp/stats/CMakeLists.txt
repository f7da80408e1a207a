# Unlike the tests, these helpers are optimized, because they touch every value.
add_library(test_reference STATIC reference.cpp stored.cpp)
target_compile_options(test_reference PRIVATE -O1)
target_include_directories(test_reference PUBLIC .)
target_link_libraries(test_reference PUBLIC tensortap_stats Threads::Threads)

tensortap_test(stats
  SOURCES cuda_queue_test.cpp cuda_test.cpp histogram_test.cpp reduce_test.cpp request_test.cpp
          view_test.cpp
  LIBRARIES test_reference mock_cuda)

if(TENSORTAP_WITH_TORCH)
  # Pip puts NVRTC beside torch, in the first folder for CUDA 13 and in the second for CUDA 12.
  set(nvidia "${TENSORTAP_TORCH_PREFIX}/../nvidia")
  set(nvrtc_path "${nvidia}/cu13/lib:${nvidia}/cuda_nvrtc/lib")
else()
  find_library(nvrtc NAMES libnvrtc.so.13 libnvrtc.so.12 PATHS /usr/local/cuda/lib64 NO_CACHE)
  if(NOT nvrtc)
    message(STATUS "NVRTC was not found, so the test that compiles the CUDA kernels is left out")
    return()
  endif()
  cmake_path(GET nvrtc PARENT_PATH nvrtc_path)
endif()
tensortap_test(nvrtc SOURCES nvrtc_test.cpp LIBRARIES tensortap_stats)
set_property(TEST nvrtc PROPERTY ENVIRONMENT_MODIFICATION
  "LD_LIBRARY_PATH=path_list_prepend:${nvrtc_path}"
  # NVRTC does not free all that it allocates.
  "ASAN_OPTIONS=path_list_append:detect_leaks=0")
# It takes longest, so it starts first.
set_property(TEST nvrtc PROPERTY COST 100)
