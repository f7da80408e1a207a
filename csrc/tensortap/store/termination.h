#pragma once

// Note [Flushing when the process is ended]
// An ended step may wait in a writer's queue for a quarter of a second, and those are the steps
// that explain why a job died. So the queues are flushed on SIGTERM, SIGINT and SIGHUP, in
// std::terminate, and at exit. Whatever would have happened then still happens: the program's own
// handler is called. One that it installs later replaces ours, and `renew_sigterm_handler` undoes
// that where it is safe.

#include <functional>
#include <list>

namespace tensortap::detail {

/// While this object exists, its function is called when the process is about to end.
class FlushAtTermination {
 public:
  /// Any thread may call `flush`, which must return within a few seconds.
  explicit FlushAtTermination(std::function<void()> flush);
  ~FlushAtTermination();
  FlushAtTermination(const FlushAtTermination&) = delete;
  FlushAtTermination& operator=(const FlushAtTermination&) = delete;

 private:
  std::list<std::function<void()>>::iterator place_;
};

/// Puts our handler of SIGTERM in front again, if the default action or a handler written in Python
/// has replaced it. Any other handler may call ours in turn, and so is left alone.
void renew_sigterm_handler();

/// Leaves all signals but faults to the program's own threads. Call it first on a thread of ours.
/// Blocking SIGXFSZ also makes a write past the file size limit fail with an error.
void block_signals();

}  // namespace tensortap::detail
