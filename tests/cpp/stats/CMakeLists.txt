# Optimised, unlike the tests: these touch every value.
add_library(test_reference STATIC cuda_shim.cpp reference.cpp)
target_compile_options(test_reference PRIVATE -O1)
target_include_directories(test_reference PUBLIC .)
target_link_libraries(test_reference PUBLIC tensortap_stats Threads::Threads)

tensortap_test(stats
  SOURCES cuda_test.cpp histogram_test.cpp reduce_test.cpp request_test.cpp view_test.cpp
  LIBRARIES test_reference)
