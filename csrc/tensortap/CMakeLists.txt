tensortap_library(base fork.cpp pattern.cpp text.cpp)
target_link_libraries(tensortap_base PUBLIC Threads::Threads)

foreach(part stats store plan device capture modules)
  add_subdirectory(${part})
endforeach()
