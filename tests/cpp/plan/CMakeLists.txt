tensortap_test(plan SOURCES plan_test.cpp smdebug_test.cpp LIBRARIES tensortap_plan)
