#include "tensortap/stats/cuda/compiler.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <random>
#include <sstream>
#include <vector>

#include "tensortap/base/text.h"
#include "tensortap/stats/cuda/driver.h"

namespace tensortap::detail::cuda {
namespace {

namespace fs = std::filesystem;

/// Prefers the NVRTC that torch has already loaded, because that one is sure to match the driver.
void* open_nvrtc() {
  for (const int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"}) {
      if (void* library = dlopen(name, RTLD_LAZY | only_loaded)) return library;
    }
  }
  fail(Error::Kind::not_found,
       "NVRTC (libnvrtc.so), which comes with torch's CUDA builds, was not found. Add its folder "
       "to LD_LIBRARY_PATH");
}

struct Nvrtc {
  using Program = void*;
  using Texts = const char* const*;

  void* library = open_nvrtc();
  Symbol<int(int*, int*)> version{library, "nvrtcVersion"};
  Symbol<int(int*)> count_architectures{library, "nvrtcGetNumSupportedArchs"};
  Symbol<int(int*)> list_architectures{library, "nvrtcGetSupportedArchs"};
  Symbol<int(Program*, const char*, const char*, int, Texts, Texts)> create{library,
                                                                            "nvrtcCreateProgram"};
  Symbol<int(Program, int, Texts)> compile{library, "nvrtcCompileProgram"};
  Symbol<int(Program, std::size_t*)> log_size{library, "nvrtcGetProgramLogSize"};
  Symbol<int(Program, char*)> log{library, "nvrtcGetProgramLog"};
  Symbol<int(Program, std::size_t*)> cubin_size{library, "nvrtcGetCUBINSize"};
  Symbol<int(Program, char*)> cubin{library, "nvrtcGetCUBIN"};
  Symbol<int(Program*)> destroy{library, "nvrtcDestroyProgram"};
  Symbol<const char*(int)> describe{library, "nvrtcGetErrorString"};
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded;
  return loaded;
}

std::string nvrtc_name() {
  int major = 0;
  int minor = 0;
  nvrtc().version(&major, &minor);
  return concat("NVRTC ", major, ".", minor);
}

/// This NVRTC may not know the GPU, but a cubin also runs on later GPUs of the same generation.
int nearest_supported(int architecture) {
  int count = 0;
  nvrtc().count_architectures(&count);
  std::vector<int> known(count);
  nvrtc().list_architectures(known.data());
  int best = 0;
  for (const int one : known) {
    if (one / 10 == architecture / 10 && one <= architecture) best = std::max(best, one);
  }
  if (best == 0) {
    fail(Error::Kind::internal, nvrtc_name(), " cannot compile for sm_", architecture,
         ". Install a build of torch that supports this GPU");
  }
  return best;
}

std::vector<std::string> options_for(DType dtype, int architecture) {
  return {concat("--gpu-architecture=sm_", nearest_supported(architecture)),
          concat("-DTENSORTAP_DTYPE=", name_of(dtype)), "--std=c++20",
          "--device-as-default-execution-space", "--ptxas-options=--verbose"};
}

std::string hash_of(std::string_view bytes) {
  return concat(std::hex, std::hash<std::string_view>()(bytes));
}

fs::path cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* weak = std::getenv("HOME");
  if (cache != nullptr && *cache != 0) return fs::path(cache) / "tensortap" / "kernels";
  return weak != nullptr ? fs::path(weak) / ".cache" / "tensortap" / "kernels" : fs::path();
}

}  // namespace

bool supports(DType dtype) {
  return (dtype >= DType::float32 && dtype <= DType::bfloat16) ||
         (dtype >= DType::float8_e4m3fn && dtype <= DType::float8_e8m0fnu);
}

Compiled compile_kernels(DType dtype, int architecture) {
  const Nvrtc& api = nvrtc();
  const auto sources = kernel_sources();
  std::vector<const char*> names{"cmath", "cstddef", "cstdint",     "cstring",    "limits",
                                 "span",  "vector",  "string_view", "type_traits"};
  std::vector<const char*> texts(names.size(), sources[1].text);
  for (const SourceFile& header : sources.subspan(2)) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  const std::vector<std::string> options = options_for(dtype, architecture);
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  Nvrtc::Program program = nullptr;
  int status = api.create(&program, sources[0].text, sources[0].name,
                          static_cast<int>(names.size()), texts.data(), names.data());
  Compiled out;
  if (status == 0) {
    status = api.compile(program, static_cast<int>(arguments.size()), arguments.data());
    const auto fetch = [&](const auto& get_size, const auto& get, std::string& into) {
      std::size_t size = 0;
      if (get_size(program, &size) != 0) return;
      into.resize(size);
      get(program, into.data());
    };
    fetch(api.log_size, api.log, out.log);
    if (status == 0) fetch(api.cubin_size, api.cubin, out.cubin);
    api.destroy(&program);
  }
  if (out.cubin.empty()) {
    fail(Error::Kind::internal, nvrtc_name(), " failed with ", api.describe(status), ": ",
         printable(out.log.c_str()));
  }
  return out;
}

std::string cached_kernels(DType dtype, int architecture) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return compile_kernels(dtype, architecture).cubin;
  std::string inputs = nvrtc_name();
  for (const std::string& option : options_for(dtype, architecture)) inputs += option;
  for (const SourceFile& source : kernel_sources()) inputs += source.text;
  const fs::path path = folder / concat(name_of(dtype), "-sm_", architecture, "-", hash_of(inputs));

  // The file's first line is a hash of the cubin, because a damaged cubin can crash the driver.
  std::ifstream cached(path, std::ios::binary);
  std::string hash;
  std::ostringstream rest;
  if (std::getline(cached, hash) && rest << cached.rdbuf() && hash == hash_of(rest.view())) {
    return rest.str();
  }

  std::string cubin = compile_kernels(dtype, architecture).cubin;
  // Many ranks may write at once, so each renames a file of its own into place. If the cache cannot
  // be written, the next run compiles again.
  const fs::path partial = concat(path.string(), ".", getpid(), ".", std::random_device()());
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  std::ofstream(partial, std::ios::binary) << hash_of(cubin) << '\n' << cubin;
  fs::rename(partial, path, ignored);
  fs::remove(partial, ignored);
  return cubin;
}

}  // namespace tensortap::detail::cuda
