# One libFuzzer program for each parser. scripts/fuzz builds and runs them.

add_library(fuzz_harness OBJECT harness.cpp)
target_include_directories(fuzz_harness PRIVATE ../cpp)
target_link_libraries(fuzz_harness PUBLIC tensortap_store)

if(TENSORTAP_SANITIZE MATCHES "fuzzer")
  # The kernels parse nothing, and tracing their loops would take most of the time.
  target_compile_options(tensortap_stats PRIVATE -fno-sanitize=fuzzer-no-link)
endif()

add_custom_target(fuzzers)
foreach(name segment index smdebug_json smdebug_event)
  add_library(fuzz_${name}_entry OBJECT ${name}.cpp)
  target_compile_definitions(fuzz_${name}_entry PRIVATE
    TEST_DATA="${tensortap_SOURCE_DIR}/tests/data")
  target_link_libraries(fuzz_${name}_entry PUBLIC fuzz_harness)
  if(TENSORTAP_SANITIZE MATCHES "fuzzer")
    add_executable(fuzz_${name})
    target_link_libraries(fuzz_${name} PRIVATE fuzz_${name}_entry fuzz_harness -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
  endif()
endforeach()
