# Two of these libraries have the names of NVIDIA's. They stay in this folder, which is on the
# search path only of the programs that link to them.

add_library(mock_device SHARED device.cpp)
target_include_directories(mock_device PUBLIC .)
target_link_libraries(mock_device PUBLIC Threads::Threads)

add_library(mock_driver SHARED cpu_kernels.cpp driver.cpp fibers.cpp)
target_include_directories(mock_driver PRIVATE "${tensortap_SOURCE_DIR}/csrc")
# The kernels load elements as wider words, which CUDA allows.
target_compile_options(mock_driver PRIVATE -O1 -fno-strict-aliasing)
target_link_libraries(mock_driver PUBLIC mock_device)
set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(mock_nvrtc SHARED nvrtc.cpp)
target_link_libraries(mock_nvrtc PUBLIC mock_device)
set_target_properties(mock_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13)

# A program that links to this finds the mocks already loaded, as it would find torch's.
add_library(mock_cuda INTERFACE)
target_link_libraries(mock_cuda INTERFACE mock_driver mock_nvrtc)
target_link_options(mock_cuda INTERFACE LINKER:--no-as-needed)

if(NOT TENSORTAP_WITH_TORCH)
  return()
endif()

add_library(fake_accelerator SHARED accelerator.cpp accelerator_ops.cpp)
target_compile_options(fake_accelerator PRIVATE -O1)
target_link_libraries(fake_accelerator PUBLIC mock_device tensortap::libtorch)

# This is all that fake_gpu.py needs.
add_custom_target(mock_gpu DEPENDS fake_accelerator mock_driver mock_nvrtc)
