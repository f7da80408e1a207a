tensortap_library(modules
  calls.cpp flatten.cpp gradient_relay.cpp hooks.cpp lifetime.cpp observe.cpp registry.cpp script.cpp)
target_link_libraries(tensortap_modules
  PUBLIC tensortap_base tensortap::libtorch PRIVATE tensortap_torch)

# A program links one of these two. See Note [Interception].
tensortap_library(interception_off interception/off.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  tensortap_library(interception
    interception/forwards.cpp interception/norms.cpp interception/original.cpp)
else()
  tensortap_library(interception interception/off.cpp)
endif()

foreach(library tensortap_interception tensortap_interception_off)
  target_link_libraries(${library} PUBLIC tensortap_modules ${CMAKE_DL_LIBS})
  # If LibTorch comes first on the link line, nothing else makes the linker take our definitions.
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
    target_link_options(${library} INTERFACE LINKER:-u,tensortap_interception)
  endif()
endforeach()

tensortap_library(api hook.cpp model.cpp optimizer.cpp session.cpp trial.cpp)
target_link_libraries(tensortap_api PUBLIC tensortap_modules PRIVATE tensortap_torch)

# The two targets that users link.
add_library(tensortap INTERFACE)
add_library(tensortap::tensortap ALIAS tensortap)
target_link_libraries(tensortap INTERFACE tensortap_interception tensortap_api)

add_library(tensortap_no_interception INTERFACE)
add_library(tensortap::no_interception ALIAS tensortap_no_interception)
target_link_libraries(tensortap_no_interception INTERFACE tensortap_interception_off tensortap_api)
set_target_properties(tensortap_no_interception PROPERTIES EXPORT_NAME no_interception)
