#include "tensortap/torch/device_api.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "tensortap/stats/cuda/gpu.h"

namespace tensortap::detail {
namespace {

std::atomic<c10::DeviceType> cuda_type = c10::DeviceType::CUDA;

/// The two functions that we need for graph captures, from whichever of CUDA and ROCm torch has
/// loaded. Torch calls ROCm devices CUDA too, and the functions mean the same in both.
struct CaptureFunctions {
  static const CaptureFunctions& get() {
    static const CaptureFunctions found = [] {
      if (void* rocm = dlopen("libc10_hip.so", RTLD_LAZY | RTLD_NOLOAD)) {
        return CaptureFunctions(rocm, "hipStreamIsCapturing", "hipThreadExchangeStreamCaptureMode");
      }
      return CaptureFunctions(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD),
                              "cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode");
    }();
    return found;
  }

  CaptureFunctions(void* library, const char* is_capturing_name, const char* exchange_mode_name) {
    if (library == nullptr) return;
    is_capturing = reinterpret_cast<decltype(is_capturing)>(dlsym(library, is_capturing_name));
    exchange_mode = reinterpret_cast<decltype(exchange_mode)>(dlsym(library, exchange_mode_name));
  }

  int (*is_capturing)(void* stream, int* status) = nullptr;
  int (*exchange_mode)(int* mode) = nullptr;
};

/// Runs `action` in the relaxed capture mode. In the default mode, querying an event would break a
/// graph capture on any other thread.
template <typename Action>
void in_relaxed_capture_mode(c10::Device device, const Action& action) {
  const auto exchange =
      device.type() == cuda_type ? CaptureFunctions::get().exchange_mode : nullptr;
  int mode = 2;  // Relaxed.
  if (exchange != nullptr) exchange(&mode);
  const std::unique_ptr<int, int (*)(int*)> restore(exchange != nullptr ? &mode : nullptr,
                                                    exchange);
  action();
}

class EventTransfer final : public Transfer {
 public:
  EventTransfer(const at::Tensor& bytes, c10::Stream stream) : device_(stream.device()) {
    if (!at::accelerator::isAccelerator(stream.device_type())) {
      host_ = bytes.cpu();  // Such a backend has no events.
      return;
    }
    const c10::StreamGuard on_stream(stream);
    // A non-blocking copy to the CPU lands in pinned memory.
    host_ = bytes.to(at::kCPU, /*non_blocking=*/true);
    event_.emplace(stream.device_type()).record(stream);
  }

  bool ready() const override {
    const std::scoped_lock lock(mutex_);
    if (arrived_ || !event_) return true;
    try {
      if (error_.empty()) in_relaxed_capture_mode(device_, [&] { arrived_ = event_->query(); });
    } catch (const std::exception& error) {
      error_ = first_line(error.what());
    }
    return arrived_;
  }
  const std::byte* bytes() const override {
    return static_cast<const std::byte*>(host_.const_data_ptr());
  }
  std::string device() const override { return device_.str(); }
  std::string error() const override {
    const std::scoped_lock lock(mutex_);
    return error_;
  }

 private:
  c10::Device device_;
  at::Tensor host_;
  std::optional<c10::Event> event_;
  mutable std::mutex mutex_;
  mutable bool arrived_ = false;
  mutable std::string error_;
};

class TorchDeviceApi final : public DeviceApi {
 public:
  bool treats_cpu_as_device() const override { return false; }

  bool has_float64(c10::Device device) const override {
    return device.type() == cuda_type || device.is_cpu();
  }

  cuda::Gpu* gpu(c10::Device device) const override {
    return device.type() == cuda_type ? &cuda::Gpu::at(device.index()) : nullptr;
  }

  c10::Stream current_stream(c10::Device device) const override {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  void* native_handle(c10::Stream stream) const override { return stream.native_handle(); }

  bool capturing(c10::Stream stream) const override {
    if (stream.device_type() != cuda_type) return false;
    // The default stream cannot be captured, and asking about it could set up a context.
    void* handle = native_handle(stream);
    const auto ask = CaptureFunctions::get().is_capturing;
    int status = 0;  // Not capturing.
    return handle != nullptr && ask != nullptr && ask(handle, &status) == 0 && status != 0;
  }

  std::shared_ptr<const Transfer> copy_to_host(const at::Tensor& bytes,
                                               c10::Stream stream) override {
    const std::scoped_lock lock(mutex_);
    in_relaxed_capture_mode(stream.device(), [&] {
      std::erase_if(transfers_, [](const auto& transfer) { return transfer.use_count() == 1; });
      transfers_.push_back(std::make_shared<EventTransfer>(bytes, stream));
    });
    return transfers_.back();
  }

 private:
  std::mutex mutex_;
  // These references ensure that `copy_to_host` destroys each transfer, on a training thread and
  // outside any capture. Destroying an event sets the thread's device, so on the writer thread it
  // would create a context on GPU 0. Freeing pinned memory records an event, which would break a
  // capture.
  std::vector<std::shared_ptr<const Transfer>> transfers_;
};

}  // namespace

std::shared_ptr<DeviceApi> torch_device_api() { return std::make_shared<TorchDeviceApi>(); }

void use_cuda_driver_for(c10::DeviceType type) { cuda_type = type; }

}  // namespace tensortap::detail
