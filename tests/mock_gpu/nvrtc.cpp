// The functions of libnvrtc that tensortap calls. The real compiler takes seconds for each dtype.
// This one gives the dtype's name as the cubin, and driver.cpp finds the kernels by that name.

#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "device.h"

namespace tensortap::mock {
namespace {

constexpr int compilation_error = 6;

struct Program {
  std::string log;
  std::string cubin;
};

int give_size(const std::string& text, std::size_t* size) {
  *size = text.size() + 1;
  return 0;
}

int give(const std::string& text, char* into) {
  std::memcpy(into, text.c_str(), text.size() + 1);
  return 0;
}

}  // namespace

extern "C" {

// The version is a part of a cached cubin's name. So a real run never finds one of ours, and a
// broken compiler is not hidden by the cache.
int nvrtcVersion(int* major, int* minor) {
  *major = 0;
  *minor = switches().compiler_broken ? 0 : 1;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return 0;
}

int nvrtcGetSupportedArchs(int* architectures) {
  architectures[0] = 90;
  return 0;
}

int nvrtcCreateProgram(Program** program, const char* /*source*/, const char* /*name*/,
                       int /*header_count*/, const char* const* /*headers*/,
                       const char* const* /*header_names*/) {
  *program = new Program;
  return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  if (switches().compiler_broken) {
    program->log = "kernels.cu(1): error: the test broke the compiler";
    return compilation_error;
  }
  constexpr std::string_view definition = "-DTENSORTAP_DTYPE=";
  for (const std::string_view option : std::span(options, count)) {
    if (option.starts_with(definition)) program->cubin = option.substr(definition.size());
  }
  return 0;
}

int nvrtcGetProgramLogSize(Program* program, std::size_t* size) {
  return give_size(program->log, size);
}
int nvrtcGetProgramLog(Program* program, char* log) { return give(program->log, log); }
int nvrtcGetCUBINSize(Program* program, std::size_t* size) {
  return give_size(program->cubin, size);
}
int nvrtcGetCUBIN(Program* program, char* cubin) { return give(program->cubin, cubin); }

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  *program = nullptr;
  return 0;
}

const char* nvrtcGetErrorString(int status) {
  return status == compilation_error ? "NVRTC_ERROR_COMPILATION" : "NVRTC_SUCCESS";
}
}

}  // namespace tensortap::mock
