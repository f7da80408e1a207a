tensortap_test(device
  SOURCES gpu_test.cpp host_test.cpp samples.cpp staging_test.cpp tensors_test.cpp
  LIBRARIES tensortap_device test_reference ${CMAKE_DL_LIBS})
