foreach(part base stats store recorder torch libtorch)
  add_subdirectory(${part})
endforeach()

if(TENSORTAP_PYTHON)
  add_subdirectory(bindings)
endif()
