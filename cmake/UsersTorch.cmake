# Sets TENSORTAP_TORCH_ROOT to the torch of the Python that we build for.
#
# Pip builds in an isolated environment. Asking for torch there would download gigabytes, and build
# against another torch than the one that will be loaded. So we step outside and find the user's.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

if(NOT TENSORTAP_TORCH_ROOT)
  set(_pythons "${Python_EXECUTABLE}")
  # Some installers isolate by a virtual environment of their own.
  foreach(_variable VIRTUAL_ENV CONDA_PREFIX)
    if(DEFINED ENV{${_variable}})
      list(APPEND _pythons "$ENV{${_variable}}/bin/python")
    endif()
  endforeach()
  foreach(_python IN LISTS _pythons)
    foreach(_unset "--unset=PYTHONHOME" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
      if(NOT TENSORTAP_TORCH_ROOT)
        execute_process(
          COMMAND "${CMAKE_COMMAND}" -E env ${_unset} "${_python}" -c
                  "import importlib.util as u, os; print(os.path.dirname(u.find_spec('torch').origin))"
          OUTPUT_VARIABLE TENSORTAP_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      endif()
    endforeach()
  endforeach()
endif()

if(NOT TENSORTAP_TORCH_ROOT)
  message(FATAL_ERROR "tensortap is built against the torch that you have, and this Python has none. "
                      "Run this, and try again:\n  pip install torch")
endif()
