#include "tensortap/device/device_api.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <chrono>
#include <optional>
#include <thread>

namespace tensortap::detail {
namespace {

/// A function of the CUDA driver, if torch has loaded that. So we link to nothing of CUDA.
template <typename Function>
Function* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

/// By default, asking after an event breaks a graph capture that any other thread has under way.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(bool cuda) : cuda_(cuda) { exchange(); }
  ~RelaxedCapture() { exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  void exchange() {
    if (!cuda_) return;
    static auto* const swap_mode = driver_function<int(int*)>("cuThreadExchangeStreamCaptureMode");
    if (swap_mode != nullptr) swap_mode(&mode_);
  }

  bool cuda_;
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

class TorchTransfer final : public Transfer {
 public:
  TorchTransfer(const at::Tensor& bytes, c10::Stream stream) : cuda_(bytes.is_cuda()) {
    if (!at::accelerator::isAccelerator(stream.device_type())) {
      host_ = bytes.cpu();  // Such a backend has no events.
      return;
    }
    const c10::StreamGuard on_stream(stream);
    const RelaxedCapture relaxed(cuda_);
    // A non-blocking copy to the CPU lands in pinned memory.
    host_ = bytes.to(at::kCPU, /*non_blocking=*/true);
    event_.emplace(stream.device_type()).record(stream);
  }

  bool ready() const override {
    const RelaxedCapture relaxed(cuda_);
    return !event_ || event_->query();
  }

  const std::byte* wait() const override {
    // Event::synchronize would spin, and take a core from the data loader.
    while (!ready()) std::this_thread::sleep_for(std::chrono::microseconds(100));
    return static_cast<const std::byte*>(host_.const_data_ptr());
  }

 private:
  bool cuda_;
  at::Tensor host_;
  std::optional<c10::Event> event_;
};

/// Torch for ROCm calls its devices CUDA too. Ask only once there is a tensor on the device.
bool is_nvidia(c10::Device device) {
  if (!device.is_cuda()) return false;
  static const bool driver = driver_function<void()>("cuInit") != nullptr;
  return driver;
}

class TorchDeviceApi final : public DeviceApi {
 public:
  bool stages_cpu() const override { return false; }

  bool has_float64(c10::Device device) const override {
    return device.is_cuda() || device.is_cpu();
  }

  const cuda::Kernels* kernels([[maybe_unused]] c10::Device device) const override {
#ifdef TENSORTAP_HAS_CUDA
    if (is_nvidia(device)) return &cuda::gpu_kernels();
#endif
    return nullptr;
  }

  c10::Stream current_stream(c10::Device device) const override {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  void* native_handle(c10::Stream stream) const override { return stream.native_handle(); }

  bool capturing(c10::Stream stream) const override {
    if (!is_nvidia(stream.device())) return false;
    static auto* const ask = driver_function<int(void*, int*)>("cuStreamIsCapturing");
    int status = 0;  // CU_STREAM_CAPTURE_STATUS_NONE
    return ask != nullptr && ask(native_handle(stream), &status) == 0 && status != 0;
  }

  std::unique_ptr<Transfer> copy_to_host(const at::Tensor& bytes, c10::Stream stream) override {
    return std::make_unique<TorchTransfer>(bytes, stream);
  }
};

}  // namespace

std::shared_ptr<DeviceApi> torch_device_api() { return std::make_shared<TorchDeviceApi>(); }

}  // namespace tensortap::detail
