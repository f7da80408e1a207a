tensortap_library(recorder
  catalog.cpp cause.cpp checks.cpp diagnosis.cpp light_cause.cpp naming.cpp omissions.cpp
  run_sink.cpp selection.cpp setup.cpp step_tracker.cpp trace.cpp watch.cpp)
target_link_libraries(tensortap_recorder PUBLIC tensortap_store)
