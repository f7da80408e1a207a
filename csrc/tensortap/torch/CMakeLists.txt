# Reduces a tensor on the device where it lives.
tensortap_library(reducer
  aten_math.cpp aten_reduce.cpp buffer_pool.cpp device_api.cpp host.cpp on_device.cpp reducer.cpp
  staging.cpp tensors.cpp transpose.cpp)
target_link_libraries(tensortap_reducer
  PUBLIC tensortap_store tensortap::libtorch PRIVATE ${CMAKE_DL_LIBS})

# Follows a training loop, and hands its tensors to the reducer.
tensortap_library(torch
  autograd.cpp engine_calls.cpp engine_light.cpp engine_steps.cpp gate.cpp gradients.cpp journal.cpp
  light_watch.cpp models.cpp omissions.cpp optimizers.cpp ranks.cpp recorder.cpp stand_in.cpp
  watch.cpp watch_full.cpp weak_tensor.cpp)
target_link_libraries(tensortap_torch PUBLIC tensortap_recorder tensortap_reducer)
