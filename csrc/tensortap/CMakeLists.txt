tensortap_library(base text.cpp)

foreach(part stats device modules)
  add_subdirectory(${part})
endforeach()
