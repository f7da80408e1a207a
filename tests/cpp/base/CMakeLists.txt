tensortap_test(base SOURCES text_test.cpp LIBRARIES tensortap_base)
