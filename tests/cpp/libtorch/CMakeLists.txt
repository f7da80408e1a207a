# tensortap::Hook and tensortap::Trial.
tensortap_test(api
  SOURCES hook_test.cpp incident_test.cpp torchscript_test.cpp trouble_test.cpp
  LIBRARIES tensortap::tensortap)

# tests/python/test_libtorch.py runs this program.
add_executable(record_model record_model.cpp)
target_compile_options(record_model PRIVATE -O0)
target_link_libraries(record_model PRIVATE tensortap::tensortap)

# The hooks for torch::nn::Module.
tensortap_test(modules SOURCES module_hooks_test.cpp LIBRARIES tensortap_interception)
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

target_sources(test_modules PRIVATE interception_test.cpp)
set_source_files_properties(interception_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "LIST_EXPORTS=\"'${CMAKE_NM}' -D --defined-only '${TENSORTAP_TORCH_CPU}'\"")

# One small program, linked in the ways that users might. It prints how often a hook ran,
# or the error that registering the hook gave.
add_library(link_probe OBJECT link_probe.cpp)
target_compile_options(link_probe PRIVATE -O0 -fvisibility=hidden)
target_link_libraries(link_probe PRIVATE tensortap_modules)

add_library(link_probe_shared SHARED)
target_link_libraries(link_probe_shared PRIVATE link_probe tensortap_interception)

function(link_test name expected)
  add_executable(link_${name} link_main.cpp)
  target_link_libraries(link_${name} PRIVATE ${ARGN})
  add_test(NAME link_${name} COMMAND link_${name})
  set_tests_properties(link_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

set(libtorch_first -Wl,--no-as-needed ${TENSORTAP_TORCH_CPU})
link_test(after_libtorch "^direct 1, wrapped 1\n$" ${libtorch_first} link_probe tensortap_interception)
link_test(without_interception "^direct 0, wrapped 1\n$" link_probe tensortap_interception_off)
link_test(shared "^direct 1, wrapped 1\n$" link_probe_shared)
link_test(shared_after_libtorch "before LibTorch on the executable's link line"
  ${libtorch_first} link_probe_shared)
link_test(forgotten "-Wl,-u,tensortap_interception" link_probe tensortap_modules)
