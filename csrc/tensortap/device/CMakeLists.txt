tensortap_library(device
  aten_math.cpp aten_reduce.cpp buffer_pool.cpp device_api.cpp fused.cpp host.cpp on_device.cpp
  reducer.cpp staging.cpp tensors.cpp transpose.cpp)
target_link_libraries(tensortap_device
  PUBLIC tensortap_stats tensortap::libtorch PRIVATE ${CMAKE_DL_LIBS})

if(TARGET tensortap_cuda)
  target_link_libraries(tensortap_device PRIVATE tensortap_cuda)
  set_source_files_properties(device_api.cpp PROPERTIES COMPILE_DEFINITIONS TENSORTAP_HAS_CUDA)
endif()
