#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <thread>

#include "tensortap/base/text.h"

namespace tensortap::detail {

/// A copy from a device to host memory that may still be under way. Any thread may use it.
class Transfer {
 public:
  virtual ~Transfer() = default;

  /// Whether the bytes have arrived. If the device fails first, they never do.
  virtual bool ready() const = 0;
  /// The bytes are valid from their arrival until the transfer is destroyed.
  virtual const std::byte* bytes() const = 0;
  /// Returns the device's name, such as "cuda:0".
  virtual std::string device() const = 0;
  /// Returns the device's error if one is known, or else "". It does not call the driver.
  virtual std::string error() const { return {}; }
  /// Queries the driver, so that `error` is up to date. The writer thread must not call it.
  virtual void ask_for_error() const {}

  /// Blocks until the bytes have arrived. Throws if the device fails first.
  virtual const std::byte* wait() const {
    // The driver's own wait would spin, and so take a core from the data loader.
    while (!ready()) {
      ask_for_error();
      if (!error().empty() && !ready()) fail(Error::Kind::internal, describe_error());
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return bytes();
  }

  /// These two return the message for a device that has failed, and for one that seems to hang.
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

/// A position within the bytes of a transfer.
struct Staged {
  /// Blocks until the bytes have arrived. The returned pointer keeps the transfer alive.
  std::shared_ptr<const std::byte> wait() const { return {transfer, transfer->wait() + offset}; }

  std::shared_ptr<const Transfer> transfer;
  std::size_t offset = 0;
};

}  // namespace tensortap::detail
