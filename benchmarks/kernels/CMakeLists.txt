add_executable(benchmark_cpu_kernels cpu.cpp)
target_link_libraries(benchmark_cpu_kernels PRIVATE tensortap_reducer)

add_executable(benchmark_gpu_kernels gpu.cpp)
target_include_directories(benchmark_gpu_kernels PRIVATE "${tensortap_SOURCE_DIR}/tests/cpp/torch")
target_link_libraries(benchmark_gpu_kernels PRIVATE tensortap_reducer ${CMAKE_DL_LIBS})
