tensortap_library(modules
  calls.cpp flatten.cpp gradient_relay.cpp hooks.cpp lifetime.cpp observe.cpp registry.cpp script.cpp)
target_link_libraries(tensortap_modules
  PUBLIC tensortap_base tensortap::libtorch PRIVATE tensortap_capture)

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
