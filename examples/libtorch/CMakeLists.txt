cmake_minimum_required(VERSION 3.22)
project(tensortap_example LANGUAGES CXX)

find_package(Torch REQUIRED)
find_package(tensortap REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE ${TORCH_LIBRARIES} tensortap::tensortap)
