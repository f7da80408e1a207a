tensortap_library(torch
  aten_math.cpp aten_reduce.cpp buffer_pool.cpp device_api.cpp host.cpp light_watch.cpp
  on_device.cpp reducer.cpp staging.cpp tensors.cpp transpose.cpp weak_tensor.cpp)
target_link_libraries(tensortap_torch
  PUBLIC tensortap_recorder tensortap::libtorch PRIVATE ${CMAKE_DL_LIBS})
