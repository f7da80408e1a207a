tensortap_test(store
  SOURCES columns_test.cpp format_test.cpp survival_test.cpp writer_test.cpp
  LIBRARIES tensortap_store)
target_compile_definitions(test_store PRIVATE TEST_DATA="${tensortap_SOURCE_DIR}/tests/data")
