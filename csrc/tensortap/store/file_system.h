#pragma once

// Reads, writes, lists and locks files. A failure throws a storage error that names the file.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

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
  /// Throws the error "cannot <action> <path>", with the current `errno` as the cause.
  [[noreturn]] void fail_to(std::string_view action) const;

 private:
  std::filesystem::path path_;
  int number_;
};

/// A file that is open for reading at any offset.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  std::uint64_t size() const;
  /// Fills `into` and returns the number of bytes read, which is smaller only at the end of the
  /// file.
  std::size_t read(std::uint64_t offset, std::span<char> into) const;

 private:
  Descriptor file_;
};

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

 private:
  Descriptor file_;
};

}  // namespace tensortap::detail
