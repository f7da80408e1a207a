tensortap_library(stats
  dtype.cpp grid.cpp histogram.cpp pass.cpp reduce.cpp request.cpp result.cpp summary.cpp
  cpu/binning.cpp cpu/dead_units.cpp cpu/elements.cpp cpu/kernels.cpp cpu/layout.cpp
  cpu/portable.cpp cpu/quantile.cpp cpu/select.cpp cpu/summarize.cpp
  cuda/compiler.cpp cuda/driver.cpp cuda/gpu.cpp cuda/ring.cpp)
target_link_libraries(tensortap_stats PUBLIC tensortap_base ${CMAKE_DL_LIBS})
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

# The first two must stay first: see kernel_sources() in cuda/compiler.h.
set(kernel_files
  cuda/kernels.cu cuda/standard_library.cu cuda/count_kernels.h cuda/launch.h cuda/moment_kernels.h
  cuda/tiles.h dtype.h grid.h histogram.h moments.h quantile.h shared.h summary.h)
list(TRANSFORM kernel_files PREPEND tensortap/stats/ OUTPUT_VARIABLE kernel_names)
set(embed "${tensortap_SOURCE_DIR}/cmake/EmbedKernels.cmake")
add_custom_command(OUTPUT kernel_sources.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${tensortap_SOURCE_DIR}/csrc" "-DFILES=${kernel_names}"
          -DOUTPUT=kernel_sources.cpp -P "${embed}"
  DEPENDS ${kernel_files} "${embed}"
  VERBATIM)
target_sources(tensortap_stats PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/kernel_sources.cpp")
