# Decides, from the option TENSORTAP_TORCH, whether to build the parts that need torch. Sets
# TENSORTAP_WITH_TORCH, and if that is true, also all that LibTorch.cmake defines.

# Sets TENSORTAP_TORCH_ROOT to the torch folder of the Python that we build for, if it has one, and
# TENSORTAP_PYTHON_TORCH_VERSION to its `torch.__version__`.
function(_tensortap_find_pythons_torch)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u, os; print(os.path.dirname(u.find_spec('torch').origin))"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(root)
    file(STRINGS "${root}/version.py" line REGEX "^__version__ = ")
    string(REGEX MATCH "[0-9][^'\"]*" version "${line}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/version.py")
    set(TENSORTAP_TORCH_ROOT "${root}" PARENT_SCOPE)
    set(TENSORTAP_PYTHON_TORCH_VERSION "${version}" PARENT_SCOPE)
  endif()
endfunction()

if(TENSORTAP_TORCH)
  string(COMPARE EQUAL "${TENSORTAP_TORCH}" AUTO _tensortap_torch_is_optional)
  if(TENSORTAP_PYTHON)
    _tensortap_find_pythons_torch()
  endif()
  if(NOT TENSORTAP_PYTHON OR TENSORTAP_TORCH_ROOT)
    include("${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake")
  elseif(NOT _tensortap_torch_is_optional)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch to build the recorder against. Install "
                        "it there, or pass -DTENSORTAP_TORCH=OFF to build only the core.")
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
