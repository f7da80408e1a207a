find_package(pybind11 CONFIG REQUIRED)

# Makes <target> export only the symbols that match <pattern>, so that no other symbol of ours, or
# of a library that we built, can clash with one that is loaded beside it.
function(tensortap_export_only target pattern)
  set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}.map")
  file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: ${pattern}; local: *; };\n")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${script}" LINKER:--exclude-libs,ALL)
endfunction()

# Both modules use the core as a shared library, which Python loads first. So little is compiled for
# each release of torch. See also Note [Loading beside TensorFlow] in python/tensortap/_loader.py.
add_library(shared_core SHARED)
foreach(part base stats store recorder)
  target_sources(shared_core PRIVATE $<TARGET_OBJECTS:tensortap_${part}>)
  target_link_libraries(shared_core PRIVATE tensortap_${part})
endforeach()
tensortap_export_only(shared_core "*tensortap*")
set_target_properties(shared_core PROPERTIES
  OUTPUT_NAME tensortap_core INSTALL_RPATH "$ORIGIN" LINKER_LANGUAGE CXX)
# Unlike a RUNPATH, an old-style RPATH also applies to the dependencies of protobuf itself.
target_link_options(shared_core PRIVATE LINKER:--disable-new-dtags LINKER:-Bsymbolic-functions)
install(TARGETS shared_core RUNTIME_DEPENDENCY_SET bundled
        LIBRARY DESTINATION tensortap/_libs COMPONENT python)

# Copy PCRE2, zstd, protobuf, and what newer releases of protobuf need, into the package, so that it
# runs where they are not installed. THIRD_PARTY_NOTICES holds the licence of each.
if(TENSORTAP_BUNDLE)
  install(RUNTIME_DEPENDENCY_SET bundled
          PRE_INCLUDE_REGEXES "^libpcre2" "^libprotobuf" "^libabsl" "^libutf8" "^libzstd"
          PRE_EXCLUDE_REGEXES "."
          LIBRARY DESTINATION tensortap/_libs COMPONENT python)
endif()

# What python/tensortap/_library/compiler.py needs to compile _capture for another torch.
set(capture_sources
  capture_module.cpp common.cpp compiled_calls.cpp python_recorder.cpp python_sources.cpp
  smdebug_conventions.cpp)
set(source tensortap/_libs/source/tensortap)
install(DIRECTORY ../base ../stats ../store ../recorder ../torch ../bindings DESTINATION ${source}
        COMPONENT python FILES_MATCHING PATTERN "*.h")
install(DIRECTORY ../torch DESTINATION ${source} COMPONENT python FILES_MATCHING PATTERN "*.cpp")
install(FILES ${capture_sources} DESTINATION ${source}/bindings COMPONENT python)

# Makes the module <name>, which finds the core in <path_to_core>, relative to its own folder.
function(tensortap_python_module name path_to_core)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  tensortap_compile_as_one(${name})
  target_include_directories(${name} PRIVATE "${tensortap_SOURCE_DIR}/csrc")
  # The shared core comes first on the link line. So the linker takes nothing from the static
  # libraries of the core, which our other libraries name, and then drops protobuf as unused.
  target_link_libraries(${name} PRIVATE -Wl,--no-as-needed shared_core -Wl,--as-needed)
  tensortap_export_only(${name} "PyInit_*")
  # Torch's libraries need no path, because `import torch` has loaded them.
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN/${path_to_core}")
endfunction()

tensortap_python_module(_store _libs
  arrays.cpp chart_lines.cpp common.cpp store_module.cpp table_binding.cpp)
target_compile_definitions(_store PRIVATE TENSORTAP_VERSION="${PROJECT_VERSION}")
install(TARGETS _store DESTINATION tensortap COMPONENT python)

if(NOT TENSORTAP_WITH_TORCH)
  return()
endif()
find_library(TENSORTAP_TORCH_PYTHON torch_python HINTS "${TENSORTAP_TORCH_PREFIX}/lib" NO_CACHE REQUIRED)

tensortap_python_module(_capture .. ${capture_sources})
target_link_libraries(_capture PRIVATE tensortap_torch "${TENSORTAP_TORCH_PYTHON}")
install(TARGETS _capture DESTINATION "tensortap/_libs/torch-${TENSORTAP_PYTHON_TORCH_VERSION}"
        COMPONENT python)
