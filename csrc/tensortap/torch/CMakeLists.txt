# Reduces a tensor on the device where it lives.
tensortap_library(reducer
  aten_reduce.cpp aten_reductions.cpp device_api.cpp host.cpp on_device.cpp reducer.cpp staging.cpp
  tensors.cpp)
target_link_libraries(tensortap_reducer
  PUBLIC tensortap_store tensortap::libtorch PRIVATE ${CMAKE_DL_LIBS})

# Follows a training loop, and hands its tensors to the reducer.
tensortap_library(torch
  attention.cpp autograd.cpp gradients.cpp inner_ops.cpp kept_calls.cpp light_watch.cpp
  long_step.cpp loop_faults.cpp model_state.cpp module_calls.cpp observer.cpp op_listener.cpp
  optimizer_state.cpp program.cpp proxy_tensor.cpp recorder.cpp recording.cpp recording_graphs.cpp
  recording_incidents.cpp recording_updates.cpp rounded_updates.cpp snapshots.cpp weak_tensor.cpp)
target_link_libraries(tensortap_torch PUBLIC tensortap_recorder tensortap_reducer)
# Without NDEBUG, at::RecordFunction has a field that the one in a released LibTorch lacks.
set_source_files_properties(op_listener.cpp PROPERTIES COMPILE_DEFINITIONS NDEBUG)
