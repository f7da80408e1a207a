# Hooks for torch::nn::Module and for TorchScript modules.
tensortap_library(modules
  calls.cpp flatten.cpp module_hooks.cpp observe.cpp registry.cpp torchscript.cpp)
target_link_libraries(tensortap_modules
  PUBLIC tensortap_base tensortap::libtorch PRIVATE tensortap_torch)

# A program links one of these two. See Note [Interception].
tensortap_library(interception_off interception/off.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  tensortap_library(interception interception/forwards.cpp)
else()
  tensortap_library(interception interception/off.cpp)
endif()

foreach(library tensortap_interception tensortap_interception_off)
  target_link_libraries(${library} PUBLIC tensortap_modules ${CMAKE_DL_LIBS})
  # Without this flag, the linker skips our forwards if LibTorch comes first on the link line.
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
    target_link_options(${library} INTERFACE LINKER:-u,tensortap_interception)
  endif()
endforeach()

# tensortap::Hook and tensortap::Trial.
tensortap_library(api hook.cpp model.cpp optimizer.cpp trial.cpp)
target_link_libraries(tensortap_api PUBLIC tensortap_modules PRIVATE tensortap_torch)

# The two targets that users link.
add_library(tensortap INTERFACE)
add_library(tensortap::tensortap ALIAS tensortap)
target_link_libraries(tensortap INTERFACE tensortap_interception tensortap_api)

add_library(tensortap_no_interception INTERFACE)
add_library(tensortap::no_interception ALIAS tensortap_no_interception)
target_link_libraries(tensortap_no_interception INTERFACE tensortap_interception_off tensortap_api)
set_target_properties(tensortap_no_interception PROPERTIES EXPORT_NAME no_interception)
