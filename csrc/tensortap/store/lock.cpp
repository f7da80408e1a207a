#include "tensortap/store/lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>

#include "tensortap/base/text.h"
#include "tensortap/store/limits.h"

// These are open-file-description locks: unlike flock, a reader can test one without taking it,
// and unlike process locks, they also exclude a second writer in the same process.

namespace tensortap::detail {
namespace {

struct HeldLocks {
  std::mutex mutex;
  std::set<int> descriptors;
};

// A DataLoader worker that outlived a killed job would otherwise keep the run locked.
HeldLocks& held_locks() {
  static HeldLocks* const held = [] {
    pthread_atfork([] { held_locks().mutex.lock(); }, [] { held_locks().mutex.unlock(); },
                   [] {
                     for (const int descriptor : held_locks().descriptors) ::close(descriptor);
                     held_locks().descriptors.clear();
                     held_locks().mutex.unlock();
                   });
    return new HeldLocks;  // Never destroyed: a hook may close during exit.
  }();
  return *held;
}

struct flock whole_file(short type) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  return range;
}

// For a file system without locks. A live writer appends after every step.
bool has_changed_lately(const std::filesystem::path& lock) {
  const std::string prefix = lock.stem().string() + ".";
  const auto lately = std::filesystem::file_time_type::clock::now() - longest_silence;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(lock.parent_path(), error), end;
       !error && entry != end; entry.increment(error)) {
    if (std::error_code ignored; entry->path().filename().string().starts_with(prefix) &&
                                 entry->last_write_time(ignored) > lately) {
      return true;
    }
  }
  return false;
}

}  // namespace

WorkerLock::WorkerLock(const std::filesystem::path& path)
    : file_(path, O_RDWR | O_CREAT, "create") {
  auto& held = held_locks();
  const std::scoped_lock guard(held.mutex);
  auto range = whole_file(F_WRLCK);
  if (::fcntl(file_.get(), F_OFD_SETLK, &range) < 0 && (errno == EAGAIN || errno == EACCES)) {
    fail(Error::Kind::exists, "another hook is writing ", path.stem().string(), " in ",
         quote(path.parent_path().string()), ". Close that hook, or choose another out_dir.");
  }
  held.descriptors.insert(file_.get());
}

WorkerLock::~WorkerLock() {
  auto& held = held_locks();
  const std::scoped_lock guard(held.mutex);
  // A child that is only starting may still share the descriptor.
  auto range = whole_file(F_UNLCK);
  ::fcntl(file_.get(), F_OFD_SETLK, &range);
  held.descriptors.erase(file_.get());
}

bool WorkerLock::may_be_held(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return errno != ENOENT && has_changed_lately(path);
  auto range = whole_file(F_RDLCK);
  const bool known = ::fcntl(descriptor, F_OFD_GETLK, &range) == 0;
  ::close(descriptor);
  return known ? range.l_type != F_UNLCK : has_changed_lately(path);
}

}  // namespace tensortap::detail
