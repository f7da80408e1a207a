# Copies the shared protobuf, and what a newer one needs of Abseil, into the package, so that a
# wheel runs where neither is installed.

file(GET_RUNTIME_DEPENDENCIES
  MODULES "@TENSORTAP_PROTOBUF_LIBRARY@"
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_INCLUDE_REGEXES "^libabsl" "^libutf8"
  PRE_EXCLUDE_REGEXES ".")

set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/tensortap/_libs")
file(MAKE_DIRECTORY "${folder}")
foreach(library "@TENSORTAP_PROTOBUF_LIBRARY@" ${libraries})
  execute_process(COMMAND "@CMAKE_OBJDUMP@" -p "${library}" OUTPUT_VARIABLE headers
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "SONAME +([^\n]+)" _ "${headers}")
  file(REAL_PATH "${library}" real)
  file(COPY_FILE "${real}" "${folder}/${CMAKE_MATCH_1}")
endforeach()

execute_process(
  COMMAND "@Python_EXECUTABLE@" "@CMAKE_CURRENT_SOURCE_DIR@/isolate_protobuf.py" "${folder}/.."
  COMMAND_ERROR_IS_FATAL ANY)
