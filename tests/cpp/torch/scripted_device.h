#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "tensortap/stats/cuda/gpu.h"
#include "tensortap/torch/device_api.h"

namespace tensortap::test {

/// Treats the CPU as a device whose streams and events the test controls.
class ScriptedDevice final : public detail::DeviceApi {
 public:
  struct Copy {
    c10::StreamId stream = 0;
    std::size_t bytes = 0;
    std::atomic<bool> arrived = false;
    std::atomic<int> waits = 0;
    std::atomic<std::thread::id> waiter;
  };

  /// Completes the copies that were queued.
  void deliver() {
    for (const auto& copy : copies) {
      copy->arrived = true;
      copy->arrived.notify_all();
    }
  }

  bool treats_cpu_as_device() const override { return true; }
  bool has_float64(c10::Device /*device*/) const override { return float64; }
  detail::cuda::Gpu* gpu(c10::Device /*device*/) const override { return kernels.get(); }
  c10::Stream current_stream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, stream);
  }
  void* native_handle(c10::Stream /*stream*/) const override { return nullptr; }
  bool capturing(c10::Stream given) const override { return given.id() == captured_stream; }

  std::shared_ptr<const detail::Transfer> copy_to_host(const at::Tensor& bytes,
                                                       c10::Stream on) override {
    const auto& copy = copies.emplace_back(std::make_shared<Copy>());
    copy->stream = on.id();
    copy->bytes = bytes.nbytes();
    copy->arrived = instant;
    return std::make_shared<Scripted>(copy, bytes.clone());
  }

  bool float64 = true;
  /// If it is set, results go through the mock driver.
  std::unique_ptr<detail::cuda::Gpu> kernels;
  bool instant = true;  ///< Whether copies arrive without `deliver`.
  c10::StreamId stream = 0;
  c10::StreamId captured_stream = -1;
  std::vector<std::shared_ptr<Copy>> copies;

 private:
  struct Scripted final : detail::Transfer {
    Scripted(std::shared_ptr<Copy> copy, at::Tensor host)
        : copy(std::move(copy)), host(std::move(host)) {}

    bool ready() const override { return copy->arrived; }
    const std::byte* wait() const override {
      copy->waiter = std::this_thread::get_id();
      ++copy->waits;
      copy->arrived.wait(false);
      return bytes();
    }
    const std::byte* bytes() const override {
      return static_cast<const std::byte*>(host.const_data_ptr());
    }
    std::string device() const override { return "scripted"; }

    std::shared_ptr<Copy> copy;
    at::Tensor host;
  };
};

}  // namespace tensortap::test
