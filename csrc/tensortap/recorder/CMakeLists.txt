tensortap_library(recorder
  catalog.cpp catalog_layers.cpp cause.cpp checks.cpp diagnosis.cpp light_cause.cpp naming.cpp
  schedule.cpp scheme.cpp selection.cpp smdebug.cpp trace.cpp)
target_link_libraries(tensortap_recorder PUBLIC tensortap_store)
