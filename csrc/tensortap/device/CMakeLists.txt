tensortap_library(device buffer_pool.cpp host.cpp reducer.cpp tensors.cpp)
target_link_libraries(tensortap_device PUBLIC tensortap_stats tensortap::libtorch)
