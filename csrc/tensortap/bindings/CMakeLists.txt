find_package(pybind11 CONFIG REQUIRED)
find_library(TENSORTAP_TORCH_PYTHON torch_python HINTS "${TENSORTAP_TORCH_PREFIX}/lib" NO_CACHE REQUIRED)

add_library(bindings_common OBJECT common.cpp)
target_link_libraries(bindings_common PUBLIC tensortap_base pybind11::pybind11 Python::Module)
set_target_properties(bindings_common PROPERTIES CXX_VISIBILITY_PRESET hidden)

function(tensortap_python_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_link_libraries(${name} PRIVATE bindings_common)
  # Nothing but the entry point is exported, so that no symbol of ours, or of a protobuf that we
  # built, meets another library's.
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${name}.map")
  file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: PyInit_*; local: *; };\n")
  target_link_options(${name} PRIVATE "LINKER:--version-script=${script}" LINKER:--as-needed)
  # Torch's libraries need no path: `import torch` has loaded them.
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN/_libs")
  install(TARGETS ${name} DESTINATION tensortap COMPONENT python)
endfunction()

tensortap_python_module(_store arrays.cpp store_module.cpp)
target_link_libraries(_store PRIVATE tensortap_recorder)
target_compile_definitions(_store PRIVATE
  TENSORTAP_VERSION="${PROJECT_VERSION}" TENSORTAP_TORCH_VERSION="${TENSORTAP_TORCH_VERSION}")

tensortap_python_module(_capture
  capture_module.cpp compiled_calls.cpp python_recorder.cpp python_sources.cpp
  smdebug_conventions.cpp)
target_link_libraries(_capture PRIVATE tensortap_torch "${TENSORTAP_TORCH_PYTHON}")

if(TENSORTAP_PROTOBUF_LIBRARY MATCHES "\\.so")
  configure_file(bundle_protobuf.cmake bundle_protobuf.cmake @ONLY)
  install(SCRIPT "${CMAKE_CURRENT_BINARY_DIR}/bundle_protobuf.cmake" COMPONENT python)
  # An old-style RPATH also serves what the bundled library needs in turn.
  target_link_options(_store PRIVATE LINKER:--disable-new-dtags)
  target_link_options(_capture PRIVATE LINKER:--disable-new-dtags)
endif()
