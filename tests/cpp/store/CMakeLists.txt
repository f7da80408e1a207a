tensortap_test(store
  SOURCES format_test.cpp survival_test.cpp writer_test.cpp LIBRARIES tensortap_store)
