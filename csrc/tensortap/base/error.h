#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tensortap {

/// The base of every exception that the library throws. Its message names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    argument,   ///< An option or a value is wrong.
    not_found,  ///< The run, tensor, step, worker or reduction does not exist.
    exists,     ///< The folder already holds this worker's run.
    storage,    ///< The disk failed, or a record is damaged.
    timeout,    ///< A wait took longer than the caller allowed.
    internal,   ///< Recording stopped because of a bug in tensortap or a device failure.
    nonfinite,  ///< The watch found a NaN or an Inf. It is thrown as a NonFiniteError.
    spike,      ///< The watch found a spike. It is thrown as a SpikeError.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

namespace detail {

/// Thrown if the folder holds the files of an earlier run, which no process is writing any more.
class EarlierRunError : public Error {
 public:
  EarlierRunError(const std::string& message, std::int64_t rank)
      : Error(Kind::exists, message), rank_(rank) {}

  /// The rank that wrote those files.
  std::int64_t rank() const noexcept { return rank_; }

 private:
  std::int64_t rank_;
};

}  // namespace detail
}  // namespace tensortap
