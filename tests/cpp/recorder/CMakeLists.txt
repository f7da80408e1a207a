tensortap_test(recorder
  SOURCES cause_test.cpp selection_test.cpp smdebug_test.cpp step_tracker_test.cpp
          "${tensortap_SOURCE_DIR}/csrc/tensortap/bindings/smdebug_conventions.cpp"
  LIBRARIES tensortap_recorder)
