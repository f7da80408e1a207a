find_package(pybind11 CONFIG REQUIRED)

# Makes <target> export only the symbols that match <pattern>, so that no other symbol of ours, or
# of a library that we built, can clash with one that is loaded beside it.
function(tensortap_export_only target pattern)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}.map")
  file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: ${pattern}; local: *; };\n")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script}" LINKER:--exclude-libs,ALL)
endfunction()

# The store is the only code that calls protobuf. Both modules use it as a shared library, which
# Python loads first. See Note [Loading beside TensorFlow] in python/tensortap/_loader.py.
add_library(shared_store SHARED $<TARGET_OBJECTS:tensortap_store>)
target_link_libraries(shared_store PRIVATE tensortap_store)
tensortap_export_only(shared_store "*tensortap*")
set_target_properties(shared_store PROPERTIES OUTPUT_NAME tensortap_store INSTALL_RPATH "$ORIGIN")
# Unlike a RUNPATH, an old-style RPATH also applies to the dependencies of protobuf itself.
target_link_options(shared_store PRIVATE LINKER:--disable-new-dtags)
install(TARGETS shared_store RUNTIME_DEPENDENCY_SET bundled
        LIBRARY DESTINATION tensortap/_libs COMPONENT python)

# Copy PCRE2, zstd, protobuf, and what newer releases of protobuf need, into the package, so that a
# wheel runs where they are not installed. THIRD_PARTY_NOTICES holds the licence of each.
install(RUNTIME_DEPENDENCY_SET bundled
        PRE_INCLUDE_REGEXES "^libpcre2" "^libprotobuf" "^libabsl" "^libutf8" "^libzstd"
        PRE_EXCLUDE_REGEXES "."
        LIBRARY DESTINATION tensortap/_libs COMPONENT python)

add_library(bindings_common OBJECT common.cpp)
target_link_libraries(bindings_common PUBLIC tensortap_base pybind11::pybind11 Python::Module)
set_target_properties(bindings_common PROPERTIES CXX_VISIBILITY_PRESET hidden)

function(tensortap_python_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  # The shared store comes first on the link line. So the linker takes nothing from the static
  # store, which our other libraries name, and then drops protobuf as unused.
  target_link_libraries(${name} PRIVATE
    -Wl,--no-as-needed shared_store -Wl,--as-needed bindings_common)
  tensortap_export_only(${name} "PyInit_*")
  # Torch's libraries need no path, because `import torch` has loaded them.
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN/_libs")
  install(TARGETS ${name} DESTINATION tensortap COMPONENT python)
endfunction()

tensortap_python_module(_store arrays.cpp chart_lines.cpp store_module.cpp table_binding.cpp)
target_link_libraries(_store PRIVATE tensortap_recorder)
target_compile_definitions(_store PRIVATE
  TENSORTAP_VERSION="${PROJECT_VERSION}" TENSORTAP_TORCH_VERSION="${TENSORTAP_TORCH_VERSION}")

if(NOT TENSORTAP_WITH_TORCH)
  return()
endif()
find_library(TENSORTAP_TORCH_PYTHON torch_python HINTS "${TENSORTAP_TORCH_PREFIX}/lib" NO_CACHE REQUIRED)

tensortap_python_module(_capture
  capture_module.cpp compiled_calls.cpp python_recorder.cpp python_sources.cpp
  smdebug_conventions.cpp)
target_link_libraries(_capture PRIVATE tensortap_torch "${TENSORTAP_TORCH_PYTHON}")
