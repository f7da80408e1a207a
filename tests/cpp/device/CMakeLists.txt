add_subdirectory("${tensortap_SOURCE_DIR}/benchmarks/kernels" "${tensortap_BINARY_DIR}/benchmarks/kernels")
