add_library(test_tensors OBJECT gpu_test.cpp samples.cpp)
target_compile_options(test_tensors PRIVATE -O0)
target_link_libraries(test_tensors PUBLIC test_main tensortap_reducer test_reference ${CMAKE_DL_LIBS})

tensortap_test(torch SOURCES host_test.cpp tensors_test.cpp LIBRARIES test_tensors)

# The mock driver would hide a real one, so its tests are a program of their own. There the tests of
# gpu_test.cpp run on the fake accelerator.
tensortap_test(torch_mock
  SOURCES aten_test.cpp check_test.cpp staging_test.cpp
  LIBRARIES test_tensors mock_cuda fake_accelerator)
