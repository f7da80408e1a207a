tensortap_library(base options.cpp pattern.cpp pattern_syntax.cpp tensor_info.cpp text.cpp)
target_link_libraries(tensortap_base PUBLIC Threads::Threads)
tensortap_add_pcre2(tensortap_base)
