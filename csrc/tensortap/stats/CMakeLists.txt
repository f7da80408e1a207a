tensortap_library(stats
  dtype.cpp grid.cpp histogram.cpp pass.cpp reduce.cpp request.cpp result.cpp summary.cpp
  cpu/binning.cpp cpu/dead_units.cpp cpu/elements.cpp cpu/kernels.cpp cpu/layout.cpp
  cpu/portable.cpp cpu/quantile.cpp cpu/select.cpp cpu/summarize.cpp cuda/output.cpp)
target_link_libraries(tensortap_stats PUBLIC tensortap_base)
# A fused multiply-add would move an interpolated quantile off NumPy's by a bit.
target_compile_options(tensortap_stats PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mpopcnt -ffp-contract=fast)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vpopcntdq)
  target_sources(tensortap_stats PRIVATE cpu/avx2.cpp cpu/avx512.cpp)
  set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(cpu/kernels.cpp PROPERTIES COMPILE_DEFINITIONS TENSORTAP_X86)
endif()

include("${tensortap_SOURCE_DIR}/cmake/Cuda.cmake")
tensortap_cuda_library(cuda/gpu.cu)
