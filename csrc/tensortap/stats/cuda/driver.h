#pragma once

// The functions of the CUDA driver that we call. They are looked up in the driver that torch has
// loaded, so tensortap links to nothing of CUDA and builds without its headers.

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "tensortap/base/text.h"

namespace tensortap::detail::cuda {

/// A function of a shared library. Throws an Error if the library lacks it.
template <typename Function>
class Symbol {
 public:
  Symbol(void* library, const char* name)
      : function_(reinterpret_cast<Function*>(dlsym(library, name))) {
    if (function_ == nullptr) {
      fail(Error::Kind::not_found, "the installed CUDA has no function ", name,
           ". Update it to CUDA 12 or later");
    }
  }

  template <typename... Arguments>
  auto operator()(Arguments... arguments) const {
    return function_(arguments...);
  }

 private:
  Function* function_;
};

/// A CUstream, which is the same as a cudaStream_t.
using Stream = void*;

/// Each function returns a CUresult, which is 0 for success. Device addresses are pointers here.
struct Driver {
  using Handle = void*;

  /// Throws an Error if this process has loaded no driver.
  static const Driver& get() {
    static const Driver driver = [] {
      void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
      if (library == nullptr) {
        fail(Error::Kind::not_found,
             "they need an NVIDIA GPU, and this process has not loaded NVIDIA's driver");
      }
      return Driver{library};
    }();
    return driver;
  }

  /// Returns the text of a CUresult, such as "device-side assert triggered".
  std::string describe(int status) const {
    const char* text = nullptr;
    return error_string(status, &text) == 0 ? text : concat("error ", status);
  }

  void* library;
  Symbol<int(int, const char**)> error_string{library, "cuGetErrorString"};
  Symbol<int(int*, int)> device{library, "cuDeviceGet"};
  Symbol<int(int*, int, int)> attribute{library, "cuDeviceGetAttribute"};
  Symbol<int(Handle*, int)> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Symbol<int(Handle*)> current_context{library, "cuCtxGetCurrent"};
  Symbol<int(Handle)> push_context{library, "cuCtxPushCurrent_v2"};
  Symbol<int(Handle*)> pop_context{library, "cuCtxPopCurrent_v2"};
  Symbol<int(Handle*, const void*)> load_module{library, "cuModuleLoadData"};
  Symbol<int(Handle*, Handle, const char*)> find_kernel{library, "cuModuleGetFunction"};
  Symbol<int(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
             void**, void**)>
      launch{library, "cuLaunchKernel"};
  Symbol<int(void**, std::size_t)> allocate{library, "cuMemAlloc_v2"};
  Symbol<int(void**, std::size_t, unsigned)> allocate_pinned{library, "cuMemHostAlloc"};
  Symbol<int(void**, void*, unsigned)> map_pinned{library, "cuMemHostGetDevicePointer_v2"};
  Symbol<int(void*, unsigned char, std::size_t, Stream)> fill{library, "cuMemsetD8Async"};
  Symbol<int(void*, const void*, std::size_t, Stream)> copy_to_host{library,
                                                                    "cuMemcpyDtoHAsync_v2"};
  Symbol<int(Stream, void*, std::uint32_t, unsigned)> write_value{library,
                                                                  "cuStreamWriteValue32_v2"};
  Symbol<int(Stream*, unsigned)> create_stream{library, "cuStreamCreate"};
  Symbol<int(Stream)> query_stream{library, "cuStreamQuery"};
  Symbol<int(Stream)> wait_for_stream{library, "cuStreamSynchronize"};
  Symbol<int(Stream, int*, std::uint64_t*, Handle*, const Handle**, std::size_t*)> capture_info{
      library, "cuStreamGetCaptureInfo_v2"};
  Symbol<int(int*)> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
};

/// Lets this thread allocate memory and query streams while any thread is capturing a CUDA graph.
/// Without this guard, such a call would make the capture fail.
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver::get().exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_ = Driver::get();
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

}  // namespace tensortap::detail::cuda
