#pragma once

// Note [Recording to a bucket]
// The writer writes to a local folder, the spool, as it would for any run. A separate process, the
// uploader, copies the spool to the bucket and removes what it has copied. So the network never
// holds up the job, and a job that is killed loses nothing. The two talk over a socket. The writer
// sends a number to ask for an upload, and the uploader sends these messages:
//
//   uploaded NUMBER       all that was written before that request is in the bucket
//   progress 0            one more piece is in the bucket
//   failed NUMBER CAUSE   an attempt has failed, and it will try again
//   refused 0 CAUSE       it has given up

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "tensortap/base/warnings.h"
#include "tensortap/store/log_writer.h"

namespace tensortap::detail {

struct SpoolOptions {
  int socket = -1;  ///< The caller keeps it, and may close it once the Spool exists.
  std::uint64_t max_bytes = 0;
};

/// The writer's end of that socket. It also keeps the spool within its size.
class Spool {
 public:
  /// How long `upload` waits.
  enum class Wait : std::uint8_t {
    briefly,      ///< For a few seconds, and not at all during an outage.
    one_attempt,  ///< Until an attempt fails, or the uploader makes no progress.
    patiently,    ///< Until the uploader makes no progress.
  };

  Spool(const SpoolOptions& options, const LogOptions& log, std::shared_ptr<Warnings> warnings);
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool();

  /// Uploads the first bytes. If the bucket refuses them, it removes the spool and throws.
  void start(const std::function<bool()>& interrupted);
  /// Asks for an upload of all that the files hold, and returns whether the bucket has it. Any
  /// thread may call it. `interrupted`, if given, is polled and ends the wait.
  bool upload(Wait wait, const std::function<bool()>& interrupted = {});
  /// Reads the uploader's messages, and throws if it has given up.
  void check();
  /// Says where the steps are that `upload` has left behind.
  std::string describe_remainder();

  /// Removes the batch's values if the spool is full. Returns false if the batch need not be
  /// written at all. Only the writer's thread may call it.
  bool admit(Batch& batch);
  /// Returns whether `admit` has removed values since the last call.
  bool take_has_dropped() { return has_dropped_.exchange(false); }

 private:
  void receive();
  void report_outage(const std::string& cause);

  int socket_;
  std::uint64_t max_bytes_;
  std::filesystem::path folder_;
  std::string url_;
  std::shared_ptr<Warnings> warnings_;

  std::mutex mutex_;
  std::uint64_t requested_ = 0;
  std::uint64_t uploaded_ = 0;
  std::uint64_t attempted_ = 0;
  std::uint64_t progress_ = 0;
  std::optional<std::string> outage_;
  std::optional<std::string> refusal_;

  std::uint64_t bytes_ = 0;  // An upper estimate.
  std::chrono::steady_clock::time_point measured_at_;
  bool is_within_step_ = false;
  bool drops_step_ = false;
  std::atomic<bool> has_dropped_ = false;
  std::optional<Mode> last_mode_;
};

}  // namespace tensortap::detail
