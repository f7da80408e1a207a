tensortap_test(api SOURCES hook_test.cpp script_test.cpp LIBRARIES tensortap::tensortap)

# tests/python/test_libtorch.py runs it.
add_executable(record_model record_model.cpp)
target_compile_options(record_model PRIVATE -O0)
target_link_libraries(record_model PRIVATE tensortap::tensortap)
