tensortap_library(stats
  dtype.cpp grid.cpp outliers.cpp reduce.cpp reductions.cpp request.cpp result.cpp summary.cpp
  cpu/counting.cpp cpu/elements.cpp cpu/kernels.cpp cpu/outliers.cpp cpu/portable.cpp
  cpu/sketch.cpp cpu/summarize.cpp cuda/compiler.cpp cuda/gpu.cpp cuda/ring.cpp)
target_link_libraries(tensortap_stats PUBLIC tensortap_base ${CMAKE_DL_LIBS})
# With a fused multiply-add, an interpolated quantile could differ from NumPy's in the last bit.
target_compile_options(tensortap_stats PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=off)
# It compiles the same loops as avx2.cpp and avx512.cpp, under names that are private to the file.
set_source_files_properties(cpu/portable.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mpopcnt -ffp-contract=fast)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vpopcntdq)
  target_sources(tensortap_stats PRIVATE cpu/avx2.cpp cpu/avx512.cpp)
  set_source_files_properties(cpu/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(cpu/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(cpu/kernels.cpp PROPERTIES COMPILE_DEFINITIONS TENSORTAP_X86)
endif()

# The library embeds the text of these files, for NVRTC to compile at run time. Keep the two .cu
# files first and in this order: see kernel_sources() in cuda/compiler.h.
set(kernel_files
  cuda/kernels.cu cuda/standard_library.cu cuda/count_kernels.h cuda/launch.h cuda/moment_kernels.h
  cuda/outlier_kernels.h cuda/sketch_kernel.h cuda/tiles.h arithmetic.h dtype.h grid.h sketch.h
  summary.h)
list(TRANSFORM kernel_files PREPEND tensortap/stats/ OUTPUT_VARIABLE kernel_names)
set(embed "${tensortap_SOURCE_DIR}/cmake/EmbedKernels.cmake")
add_custom_command(OUTPUT kernel_sources.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${tensortap_SOURCE_DIR}/csrc" "-DFILES=${kernel_names}"
          -DOUTPUT=kernel_sources.cpp -P "${embed}"
  DEPENDS ${kernel_files} "${embed}"
  VERBATIM)
target_sources(tensortap_stats PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/kernel_sources.cpp")
