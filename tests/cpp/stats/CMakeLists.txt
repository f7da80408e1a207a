# Optimised, unlike the tests: it sorts and sums every value.
add_library(test_reference STATIC reference.cpp)
target_include_directories(test_reference PUBLIC .)
target_link_libraries(test_reference PUBLIC tensortap_stats)

tensortap_test(stats
  SOURCES reduce_test.cpp
  LIBRARIES test_reference Threads::Threads)
