#pragma once

// Reads, writes, lists and locks files. A failure throws a storage error that names the file.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tensortap/base/error.h"

namespace tensortap::detail {

using Paths = std::vector<std::filesystem::path>;

/// Where no lock shows whether a writer is alive, it counts as dead after this long with no write.
constexpr std::chrono::minutes longest_silence{30};

/// Whether the path exists. It returns false, and does not throw, if that cannot be found out.
bool path_exists(const std::filesystem::path& path);

/// What `list_folder` does with a folder that it cannot read.
enum class IfUnreadable : std::uint8_t { fail, fail_unless_missing, skip };

/// Calls `visit` with the path of each entry of the folder, in no particular order.
void list_folder(const std::filesystem::path& folder, IfUnreadable policy,
                 const std::function<void(const std::filesystem::path&)>& visit);

/// Creates the folder and its parents, unless they exist.
void create_folder(const std::filesystem::path& folder);

/// Removes the files, and ignores those that are missing. `remedy` ends the message of an error.
void remove_files(const Paths& paths, std::string_view remedy);

/// A file that is open for appending.
class OutputFile {
 public:
  virtual ~OutputFile() = default;
  /// Appends at least one byte of `bytes`, and returns how many it wrote.
  virtual std::size_t write_some(std::string_view bytes) = 0;
  /// Waits until the written bytes are on the disk.
  virtual void sync() = 0;
  /// Makes the written bytes visible to other hosts, where writing alone does not.
  virtual void publish() {}
  /// Closes the file. A network file system may report a full quota only now.
  virtual void close() = 0;
  /// Returns false if the file, or a folder above it, is known to have been removed or moved.
  virtual bool is_at_its_path() const { return true; }

  void write(std::string_view bytes) {
    while (!bytes.empty()) bytes.remove_prefix(write_some(bytes));
  }
};

/// Creates every file that a writer appends to, so that a test can make the disk slow or full.
class Disk {
 public:
  virtual ~Disk() = default;
  /// Creates a new file. Throws if the path already exists.
  virtual std::unique_ptr<OutputFile> create(const std::filesystem::path& path) = 0;
};

std::shared_ptr<Disk> real_disk();

/// Owns an open file descriptor.
class Descriptor {
 public:
  /// Opens the file. If that fails, it throws the error "cannot <action> <path>".
  Descriptor(std::filesystem::path path, int flags, std::string_view action);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return number_; }
  const std::filesystem::path& path() const { return path_; }
  /// Closes the file, and throws if that reports an error of an earlier write.
  void close();
  /// Throws the error "cannot <action> <path>", with the current `errno` as the cause.
  [[noreturn]] void fail_to(std::string_view action) const;

 private:
  std::filesystem::path path_;
  int number_;
};

/// Thrown by a read of a file that has been replaced since it was opened. Open it again.
class FileReplacedError : public Error {
 public:
  explicit FileReplacedError(const std::filesystem::path& path);
};

/// A file that is open for reading at any offset.
class InputFile {
 public:
  virtual ~InputFile() = default;
  /// Returns the size that the file had when it was opened.
  virtual std::uint64_t size() const = 0;
  /// Fills `into` and returns the number of bytes read, which is smaller only at the end of the
  /// file.
  virtual std::size_t read(std::uint64_t offset, std::span<char> into) const = 0;
};

using FileTime = std::chrono::system_clock::time_point;

struct FileStatus {
  std::uint64_t size = 0;
  FileTime modified;  ///< A bucket has none for a folder.
  bool is_folder = false;

  bool operator==(const FileStatus&) const = default;
};

/// Everything that a reader asks of a disk or of a bucket.
class FileSystem {
 public:
  using Visit = std::function<void(const std::filesystem::path&)>;

  virtual ~FileSystem() = default;
  /// Like `list_folder`, for the entries whose names begin with `prefix`.
  virtual void list(const std::filesystem::path& folder, std::string_view prefix,
                    IfUnreadable policy, const Visit& visit) = 0;
  /// Returns nothing if the path does not exist.
  virtual std::optional<FileStatus> status(const std::filesystem::path& path) = 0;
  virtual std::unique_ptr<InputFile> open(const std::filesystem::path& path) = 0;
  /// Whether a writer may hold this lock file.
  virtual bool is_locked(const std::filesystem::path& lock) = 0;

  /// Whether each read is a request over a network, so that few large reads are best.
  virtual bool is_remote() const { return false; }
  /// A bucket answers `list` and `status` from memory until this is called.
  virtual void forget_listings() {}

  bool exists(const std::filesystem::path& path) { return status(path).has_value(); }
};

std::shared_ptr<FileSystem> local_file_system();

/// Marks a worker's files as being written, until the lock is destroyed or the process dies. A
/// forked child does not inherit it. On a file system without locks, it does not stop a second
/// writer.
class WorkerLock {
 public:
  /// Throws an `exists` error if another writer holds the lock, in this process or in another.
  explicit WorkerLock(const std::filesystem::path& path);
  ~WorkerLock();

  /// Whether a writer holds the lock. If the file system cannot tell, it returns whether one of the
  /// worker's files has changed within `longest_silence`.
  static bool may_be_held(const std::filesystem::path& path);

  /// Sets the lock file's time to now, which tells `tensortap sync` to upload at once.
  void touch() const;

 private:
  Descriptor file_;
};

}  // namespace tensortap::detail
