tensortap_library(base fork.cpp options.cpp pattern.cpp text.cpp)
target_link_libraries(tensortap_base PUBLIC Threads::Threads)

foreach(part stats store plan recorder torch capture modules api)
  add_subdirectory(${part})
endforeach()

if(TENSORTAP_PYTHON)
  add_subdirectory(bindings)
endif()
