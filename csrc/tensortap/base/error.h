#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tensortap {

/// The one exception type of the library. Its message names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    argument,   ///< A wrong option or value.
    not_found,  ///< No such run, tensor, step, worker or reduction.
    exists,     ///< The folder already holds this worker's run.
    storage,    ///< The disk failed, or a record is damaged.
    timeout,
    internal,   ///< Recording stopped because of a fault of ours, or of the device.
    nonfinite,  ///< The watch's alarm, thrown as a NonFiniteError.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

namespace detail {

/// The folder holds the files of an earlier run, which no other process is writing.
class EarlierRunError : public Error {
 public:
  EarlierRunError(const std::string& message, std::int64_t rank)
      : Error(Kind::exists, message), rank_(rank) {}

  /// The rank whose files are in the way.
  std::int64_t rank() const noexcept { return rank_; }

 private:
  std::int64_t rank_;
};

}  // namespace detail
}  // namespace tensortap
