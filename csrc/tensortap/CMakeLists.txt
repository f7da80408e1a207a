foreach(part base stats store recorder)
  add_subdirectory(${part})
endforeach()

if(TENSORTAP_WITH_TORCH)
  add_subdirectory(torch)
  add_subdirectory(libtorch)
endif()

if(TENSORTAP_PYTHON)
  add_subdirectory(bindings)
endif()
