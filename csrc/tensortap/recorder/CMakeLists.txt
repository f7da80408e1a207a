tensortap_library(recorder
  catalog.cpp cause.cpp checks.cpp curve.cpp diagnosis.cpp harm.cpp incidents.cpp kept_steps.cpp
  light_cause.cpp manifest.cpp naming.cpp omissions.cpp run_sink.cpp selection.cpp setup.cpp
  spike_cause.cpp spikes.cpp step_tracker.cpp trace.cpp vitals.cpp vitals_sink.cpp watch.cpp)
target_link_libraries(tensortap_recorder PUBLIC tensortap_store PRIVATE $<BUILD_INTERFACE:tensortap_json>)
