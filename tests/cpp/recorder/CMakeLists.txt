tensortap_test(recorder SOURCES selection_test.cpp smdebug_test.cpp LIBRARIES tensortap_recorder)
