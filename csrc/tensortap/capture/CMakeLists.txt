tensortap_library(capture
  autograd.cpp engine_calls.cpp engine_light.cpp engine_steps.cpp gate.cpp gradients.cpp journal.cpp
  models.cpp omissions.cpp optimizers.cpp ranks.cpp recorder.cpp stand_in.cpp watch.cpp
  watch_full.cpp)
target_link_libraries(tensortap_capture PUBLIC tensortap_torch)
