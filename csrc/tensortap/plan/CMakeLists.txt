tensortap_library(plan
  catalog.cpp catalog_layers.cpp checks.cpp naming.cpp schedule.cpp scheme.cpp selection.cpp
  smdebug.cpp)
target_link_libraries(tensortap_plan PUBLIC tensortap_stats)
