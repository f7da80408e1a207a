tensortap_library(base fork.cpp options.cpp pattern.cpp tensor_info.cpp text.cpp)
target_link_libraries(tensortap_base PUBLIC Threads::Threads)
