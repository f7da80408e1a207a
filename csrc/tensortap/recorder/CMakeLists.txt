tensortap_library(recorder cause.cpp diagnosis.cpp light_cause.cpp trace.cpp)
target_link_libraries(tensortap_recorder PUBLIC tensortap_plan tensortap_store)
