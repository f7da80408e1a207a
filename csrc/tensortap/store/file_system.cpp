#include "tensortap/store/file_system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

namespace fs = std::filesystem;

template <typename Call>
auto retry_if_interrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

class RealFile final : public OutputFile {
 public:
  explicit RealFile(const fs::path& path) : file_(path, O_WRONLY | O_CREAT | O_EXCL, "create") {
    struct statfs about{};
    is_on_nfs_ = ::fstatfs(file_.get(), &about) == 0 && about.f_type == NFS_SUPER_MAGIC;
  }

  std::size_t write_some(std::string_view bytes) override {
    const auto written =
        retry_if_interrupted([&] { return ::write(file_.get(), bytes.data(), bytes.size()); });
    // Some FUSE file systems report a full disk in this way. A retry would loop for ever.
    if (written == 0) errno = ENOSPC;
    if (written <= 0) file_.fail_to("write");
    size_ += written;
    if (size_ - advised_ >= cache_window) drop_from_page_cache();
    return static_cast<std::size_t>(written);
  }

  void sync() override {
    const bool failed = retry_if_interrupted([&] { return ::fsync(file_.get()); }) < 0;
    // Some network and FUSE file systems have no sync.
    if (failed && errno != EINVAL && errno != ENOSYS && errno != ENOTSUP) file_.fail_to("sync");
  }

  // NFS keeps written pages on this host until a sync, and only then reports a full quota.
  void publish() override {
    if (is_on_nfs_ && std::exchange(published_, size_) != size_) sync();
  }

  void close() override { file_.close(); }

  bool is_at_its_path() const override {
    struct stat named{};
    struct stat open{};
    if (::stat(file_.path().c_str(), &named) < 0) return errno != ENOENT && errno != ENOTDIR;
    // Some FUSE file systems change a file's inode number, so the size must differ too.
    return ::fstat(file_.get(), &open) < 0 || named.st_ino == open.st_ino || named.st_size == size_;
  }

 private:
  static constexpr off_t cache_window = off_t{8} << 20;

  // Written data would push the training job's own data out of the page cache, and a new page costs
  // more than a reused one. This call starts writing pages to the disk without waiting, and drops
  // those that are already written.
  void drop_from_page_cache() {
    ::posix_fadvise(file_.get(), 0, size_, POSIX_FADV_DONTNEED);
    advised_ = size_;
  }

  Descriptor file_;
  off_t size_ = 0;
  off_t advised_ = 0;
  off_t published_ = 0;
  bool is_on_nfs_ = false;
};

class RealDisk final : public Disk {
  std::unique_ptr<OutputFile> create(const fs::path& path) override {
    return std::make_unique<RealFile>(path);
  }
};

class LocalInputFile final : public InputFile {
 public:
  explicit LocalInputFile(const fs::path& path) : file_(path, O_RDONLY, "read") {
    struct stat status{};
    if (::fstat(file_.get(), &status) < 0) fail_to_read();
    size_ = static_cast<std::uint64_t>(status.st_size);
  }

  std::uint64_t size() const override { return size_; }

  std::size_t read(std::uint64_t offset, std::span<char> into) const override {
    std::size_t done = 0;
    while (done < into.size()) {
      const auto got = retry_if_interrupted([&] {
        return ::pread(file_.get(), &into[done], into.size() - done,
                       static_cast<off_t>(offset + done));
      });
      if (got < 0) fail_to_read();
      if (got == 0) break;
      done += static_cast<std::size_t>(got);
    }
    return done;
  }

 private:
  [[noreturn]] void fail_to_read() const {
    if (errno == ESTALE) throw FileReplacedError(file_.path());  // By another host, on NFS.
    file_.fail_to("read");
  }

  Descriptor file_;
  std::uint64_t size_ = 0;
};

class LocalFileSystem final : public FileSystem {
  void list(const fs::path& folder, std::string_view prefix, IfUnreadable policy,
            const Visit& visit) override {
    list_folder(folder, policy, [&](const fs::path& path) {
      if (prefix.empty() || path.filename().string().starts_with(prefix)) visit(path);
    });
  }

  std::optional<FileStatus> status(const fs::path& path) override {
    struct stat status{};
    if (::stat(path.c_str(), &status) < 0) return std::nullopt;
    const auto modified = std::chrono::seconds(status.st_mtim.tv_sec) +
                          std::chrono::nanoseconds(status.st_mtim.tv_nsec);
    return FileStatus{static_cast<std::uint64_t>(status.st_size), FileTime(modified),
                      S_ISDIR(status.st_mode)};
  }

  std::unique_ptr<InputFile> open(const fs::path& path) override {
    return std::make_unique<LocalInputFile>(path);
  }

  bool is_locked(const fs::path& lock) override { return WorkerLock::may_be_held(lock); }
};

struct HeldLocks {
  std::mutex mutex;
  std::set<int> descriptors;
};

// A forked child closes these descriptors. Otherwise a DataLoader worker that outlived a killed job
// would keep the run locked.
HeldLocks& held_locks() {
  static HeldLocks* const held = [] {
    pthread_atfork([] { held_locks().mutex.lock(); }, [] { held_locks().mutex.unlock(); },
                   [] {
                     for (const int descriptor : held_locks().descriptors) ::close(descriptor);
                     held_locks().descriptors.clear();
                     held_locks().mutex.unlock();
                   });
    return new HeldLocks;  // Never destroyed, because a hook may close during exit.
  }();
  return *held;
}

struct flock whole_file(short type) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  return range;
}

// This replaces the lock on a file system that has none. A live writer appends after every step.
bool has_changed_recently(const fs::path& lock) {
  const std::string prefix = lock.stem().string() + ".";
  const auto cutoff = fs::file_time_type::clock::now() - longest_silence;
  bool has_changed = false;
  list_folder(lock.parent_path(), IfUnreadable::skip, [&](const fs::path& path) {
    std::error_code ignored;
    has_changed |=
        path.filename().string().starts_with(prefix) && fs::last_write_time(path, ignored) > cutoff;
  });
  return has_changed;
}

}  // namespace

bool path_exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

void list_folder(const fs::path& folder, IfUnreadable policy,
                 const std::function<void(const fs::path&)>& visit) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    visit(entry->path());
  }
  if (!error || policy == IfUnreadable::skip) return;
  const bool is_missing =
      error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory;
  if (is_missing && policy == IfUnreadable::fail_unless_missing) return;
  fail(Error::Kind::storage, "cannot list ", quote(folder.string()), ": ", error.message(), ".");
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  // Several ranks may create the folder at once, so an error matters only if it is missing after.
  fs::create_directories(folder, error);
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) {
    fail(Error::Kind::storage, "cannot create the folder ", quote(folder.string()), ": ",
         error.message(), ".");
  }
}

void remove_files(const Paths& paths, std::string_view remedy) {
  for (const auto& path : paths) {
    if (std::error_code error; fs::remove(path, error), error) {
      fail(Error::Kind::storage, "cannot replace ", quote(path.string()), ": ", error.message(),
           ". ", remedy);
    }
  }
}

std::shared_ptr<Disk> real_disk() { return std::make_shared<RealDisk>(); }

std::shared_ptr<FileSystem> local_file_system() {
  // It is never destroyed, because a hook may close during exit.
  static FileSystem* const system = new LocalFileSystem;
  return {std::shared_ptr<void>(), system};
}

Descriptor::Descriptor(fs::path path, int flags, std::string_view action)
    : path_(std::move(path)),
      // Without O_NONBLOCK, this would hang on a pipe that has the name of one of the run's files.
      number_(retry_if_interrupted(
          [&] { return ::open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666); })) {
  if (number_ < 0) fail_to(action);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

void Descriptor::close() {
  // Linux closes the descriptor even if the call is interrupted.
  if (::close(std::exchange(number_, -1)) < 0 && errno != EINTR) fail_to("write");
}

void Descriptor::fail_to(std::string_view action) const {
  const auto cause = std::generic_category().message(errno);
  fail(Error::Kind::storage, "cannot ", action, " ", quote(path_.string()), ": ", cause, ".");
}

FileReplacedError::FileReplacedError(const fs::path& path)
    : Error(Kind::storage, quote(path.string()) + " was replaced while it was read. Try again.") {}

// This is an open-file-description lock. Unlike with flock, a reader can test it without taking it.
// Unlike a process lock, it also excludes a second writer in the same process.
WorkerLock::WorkerLock(const fs::path& path) : file_(path, O_RDWR | O_CREAT, "create") {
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
  // Unlock explicitly, because a child that was just forked may still share the descriptor.
  auto range = whole_file(F_UNLCK);
  ::fcntl(file_.get(), F_OFD_SETLK, &range);
  held.descriptors.erase(file_.get());
}

void WorkerLock::touch() const { ::futimens(file_.get(), nullptr); }

bool WorkerLock::may_be_held(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return errno != ENOENT && has_changed_recently(path);
  auto range = whole_file(F_RDLCK);
  const bool known = ::fcntl(descriptor, F_OFD_GETLK, &range) == 0;
  ::close(descriptor);
  return known ? range.l_type != F_UNLCK : has_changed_recently(path);
}

}  // namespace tensortap::detail
