# Decides, from the option TENSORTAP_TORCH, whether to build the parts that need torch. Sets
# TENSORTAP_WITH_TORCH, and if that is true, also all that LibTorch.cmake defines.

# Sets TENSORTAP_TORCH_ROOT to the torch folder of the Python that we build for, if it has one.
#
# Pip builds in an isolated environment. Requiring torch there would download gigabytes, and would
# build against another torch than the one that the user imports. So this looks outside it.
function(_tensortap_find_pythons_torch)
  set(pythons "${Python_EXECUTABLE}")
  # Some installers build in a virtual environment of their own, so also try the active one.
  foreach(variable VIRTUAL_ENV CONDA_PREFIX)
    if(DEFINED ENV{${variable}})
      list(APPEND pythons "$ENV{${variable}}/bin/python")
    endif()
  endforeach()
  foreach(python IN LISTS pythons)
    foreach(unset "--unset=PYTHONHOME" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
      execute_process(
        COMMAND "${CMAKE_COMMAND}" -E env ${unset} "${python}" -c
                "import importlib.util as u, os; print(os.path.dirname(u.find_spec('torch').origin))"
        OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      if(root)
        set(TENSORTAP_TORCH_ROOT "${root}" PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
endfunction()

if(TENSORTAP_TORCH)
  string(COMPARE EQUAL "${TENSORTAP_TORCH}" AUTO _tensortap_torch_is_optional)
  if(TENSORTAP_PYTHON AND NOT TENSORTAP_TORCH_ROOT)
    _tensortap_find_pythons_torch()
  endif()
  if(NOT TENSORTAP_PYTHON OR TENSORTAP_TORCH_ROOT)
    include("${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake")
  elseif(NOT _tensortap_torch_is_optional)
    message(FATAL_ERROR "tensortap is built against the torch that you have, and this Python has "
                        "none. Run this, and try again:\n  pip install torch")
  endif()
endif()

set(TENSORTAP_WITH_TORCH OFF)
if(TENSORTAP_TORCH AND TARGET tensortap::libtorch)
  set(TENSORTAP_WITH_TORCH ON)
elseif(TENSORTAP_TORCH)
  message(NOTICE
    "Torch was not found, so only tensortap's core is built. It can read runs, but the parts that\n"
    "record a model (torch/, libtorch/ and the module _capture) and their tests are left out.\n"
    "To build those, install torch, name its folder in CMAKE_PREFIX_PATH, and pass "
    "-DTENSORTAP_TORCH=ON.")
else()
  message(STATUS "TENSORTAP_TORCH is off, so the parts that need torch are left out")
endif()
