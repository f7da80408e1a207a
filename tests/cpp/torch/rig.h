#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fresh_mock.h"
#include "scripted_device.h"
#include "tensortap/torch/reducer.h"

namespace tensortap::test {

/// A Reducer on a scripted device, which can have our kernels through the mock driver.
struct Rig : FreshMock {
  explicit Rig(bool with_kernels = false, std::size_t max_bytes = 64U << 20U)
      : reducer([this](const std::string& message) { warnings.push_back(message); }, device,
                max_bytes) {
    if (with_kernels) device->kernels = std::make_unique<detail::cuda::Gpu>(0);
  }

  std::shared_ptr<ScriptedDevice> device = std::make_shared<ScriptedDevice>();
  std::vector<std::string> warnings;
  detail::Reducer reducer;
};

}  // namespace tensortap::test
