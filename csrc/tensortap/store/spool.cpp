#include "tensortap/store/spool.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <sstream>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds socket_poll_interval(20);
constexpr std::chrono::seconds brief_wait(3);
constexpr std::chrono::seconds longest_wait_for_progress(30);
constexpr std::chrono::milliseconds measuring_interval(250);

}  // namespace

Spool::Spool(const SpoolOptions& options, const LogOptions& log, std::shared_ptr<Warnings> warnings)
    : socket_(::fcntl(options.socket, F_DUPFD_CLOEXEC, 0)),
      max_bytes_(options.max_bytes),
      folder_(log.folder),
      url_(log.url),
      warnings_(std::move(warnings)) {}

Spool::~Spool() { ::close(socket_); }

// The caller holds the mutex.
void Spool::receive() {
  std::array<char, 4096> buffer{};
  while (!refusal_ && uploaded_ != std::numeric_limits<std::uint64_t>::max()) {
    const auto size = ::recv(socket_, buffer.data(), buffer.size(), MSG_DONTWAIT);
    // Linux reports a reset if the uploader has left a request unread, before its last messages.
    if (size < 0 && (errno == EINTR || errno == ECONNRESET)) continue;
    if (size < 0 && errno == EAGAIN) return;
    std::istringstream message(
        size > 0 ? std::string(buffer.data(), size)
                 : concat("refused 0 the process that uploads to ", quote(url_), " has ended."));
    std::string kind;
    std::uint64_t number = 0;
    std::string cause;
    std::getline(message >> kind >> number >> std::ws, cause);
    attempted_ = std::max(attempted_, number);
    if (kind == "refused") {
      refusal_ = cause;
    } else if (kind == "failed") {
      report_outage(cause);
    } else {
      uploaded_ = std::max(uploaded_, number);
      ++progress_;
      outage_.reset();
    }
  }
}

void Spool::report_outage(const std::string& cause) {
  outage_ = cause;
  warnings_->once("outage",
                  concat(cause,
                         " Training goes on, and the uploads will catch up. Until "
                         "then, up to ",
                         max_bytes_ >> 20, " MiB wait in ", quote(folder_.string()), "."));
}

std::string Spool::describe_remainder() {
  return concat("What the bucket lacks is in ", quote(folder_.string()),
                ". If that folder stays, run: tensortap sync ", shell_word(folder_.string()), " ",
                shell_word(url_));
}

void Spool::check() {
  const std::scoped_lock lock(mutex_);
  receive();
  if (refusal_) fail(Error::Kind::storage, *refusal_, " ", describe_remainder());
}

void Spool::start(const std::function<bool()>& interrupted) {
  upload(Wait::one_attempt, interrupted);
  const std::scoped_lock lock(mutex_);
  if (!refusal_) return;
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
  throw Error(Error::Kind::storage, *refusal_);
}

bool Spool::upload(Wait wait, const std::function<bool()>& interrupted) {
  std::unique_lock lock(mutex_);
  const std::uint64_t request = ++requested_;
  const std::string text = std::to_string(request);
  ::send(socket_, text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  std::uint64_t progress = progress_;
  // Count polls and not clock time, so that a suspended job is not mistaken for an outage.
  for (Clock::duration idle{};; idle += socket_poll_interval) {
    receive();
    if (uploaded_ >= request) return true;
    if (refusal_) return false;
    if (wait == Wait::briefly && (outage_ || idle >= brief_wait)) return false;
    if (wait != Wait::briefly && std::exchange(progress, progress_) != progress_) idle = {};
    if (wait == Wait::one_attempt && outage_ && (attempted_ >= request || idle >= brief_wait)) {
      return false;
    }
    if (idle >= longest_wait_for_progress) {
      if (!outage_)
        report_outage(concat("cannot upload to ", quote(url_), ": it does not answer."));
      return false;
    }
    lock.unlock();
    pollfd readable{socket_, POLLIN, 0};
    ::poll(&readable, 1, static_cast<int>(socket_poll_interval.count()));
    if (interrupted && interrupted()) return false;
    lock.lock();
  }
}

bool Spool::admit(Batch& batch) {
  if (!std::exchange(is_within_step_, !batch.ends_step)) {
    const auto now = Clock::now();
    if (bytes_ >= max_bytes_ && (!drops_step_ || now - measured_at_ >= measuring_interval)) {
      const auto system = local_file_system();
      bytes_ = 0;
      list_folder(folder_, IfUnreadable::skip, [&](const auto& path) {
        bytes_ += system->status(path).value_or(FileStatus{}).size;
      });
      measured_at_ = now;
    }
    drops_step_ = bytes_ >= max_bytes_;
  }
  // A reader needs the first step after each change of mode, to number the others.
  const bool changes_mode =
      batch.ends_step && std::exchange(last_mode_, batch.step.mode) != batch.step.mode;
  if (!drops_step_) {
    bytes_ += sizeof(Batch);
    for (const auto& value : batch.values) bytes_ += bytes_held(value.measurement);
    return true;
  }
  warnings_->once("full spool",
                  concat("the ", max_bytes_ >> 20, " MiB that may wait for ", quote(url_),
                         " are used up at ", name_of(batch.step.mode), " step ", batch.step.number,
                         ". Steps are not saved until the uploads catch up. Save less, or raise "
                         "max_queue_bytes."));
  if (!batch.values.empty()) has_dropped_ = true;
  batch.values.clear();
  batch.ends_step = true;
  return changes_mode || !batch.findings.empty();
}

}  // namespace tensortap::detail
