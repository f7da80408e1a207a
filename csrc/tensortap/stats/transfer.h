#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <thread>

#include "tensortap/base/text.h"

namespace tensortap::detail {

/// Bytes that a device has been asked to write to host memory. Any thread may use it.
class Transfer {
 public:
  virtual ~Transfer() = default;

  /// Whether the bytes have arrived. After an error of the device they never do.
  virtual bool ready() const = 0;
  /// Valid once they have arrived, and for as long as the transfer lives.
  virtual const std::byte* bytes() const = 0;
  /// Such as "cuda:0".
  virtual std::string device() const = 0;
  /// The error that the device is known to have, if any. It does not call the driver.
  virtual std::string error() const { return {}; }
  /// Asks the driver, so that `error` is up to date. The writer thread must not call it.
  virtual void ask_for_error() const {}

  /// Blocks until the bytes have arrived. Throws after an error of the device.
  virtual const std::byte* wait() const {
    // A device's own way to wait would spin, and take a core from the data loader.
    while (!ready()) {
      ask_for_error();
      if (!error().empty() && !ready()) fail(Error::Kind::internal, describe_error());
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return bytes();
  }

  std::string describe_error() const {
    return concat("the device ", device(), " has failed (", error(),
                  "). The steps before that are in the run.");
  }
  std::string describe_hang(std::chrono::duration<double> waited) const {
    return concat("the device ", device(), " has not finished its work in ", waited.count(),
                  " s. It may be hung, or waiting for another rank. The steps before that are in "
                  "the run.");
  }
};

/// A place within a transfer's bytes.
struct Staged {
  /// The pointer keeps the transfer alive.
  std::shared_ptr<const std::byte> wait() const { return {transfer, transfer->wait() + offset}; }

  std::shared_ptr<const Transfer> transfer;
  std::size_t offset = 0;
};

}  // namespace tensortap::detail
