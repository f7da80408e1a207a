#pragma once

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

/// Returns false also if the path cannot be examined.
bool path_exists(const std::filesystem::path& path);

/// What `list_folder` does with a folder that it cannot read.
enum class IfUnreadable : std::uint8_t { fail, fail_unless_missing, skip };

/// Calls `visit` with the path of each entry of the folder, in no particular order.
void list_folder(const std::filesystem::path& folder, IfUnreadable policy,
                 const std::function<void(const std::filesystem::path&)>& visit);

/// Creates the folder and its parents, unless they exist.
void create_folder(const std::filesystem::path& folder);

/// Removes those of the files that exist. `remedy` ends the message of an error.
void remove_files(const Paths& paths, std::string_view remedy);

class OutputFile {
 public:
  virtual ~OutputFile() = default;
  /// Appends some of `bytes`, and returns how many.
  virtual std::size_t write_some(std::string_view bytes) = 0;
  virtual void sync() = 0;

  void write(std::string_view bytes) {
    while (!bytes.empty()) bytes.remove_prefix(write_some(bytes));
  }
};

/// All writing goes through this, so that a test can fill or slow the disk.
class Disk {
 public:
  virtual ~Disk() = default;
  /// Never replaces a file.
  virtual std::unique_ptr<OutputFile> create(const std::filesystem::path& path) = 0;
};

std::shared_ptr<Disk> real_disk();

/// An open file descriptor.
class Descriptor {
 public:
  /// `action` completes "cannot ... <path>" in the error.
  Descriptor(std::filesystem::path path, int flags, std::string_view action);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return number_; }
  /// Throws for the current `errno`.
  [[noreturn]] void fail_to(std::string_view action) const;

 private:
  std::filesystem::path path_;
  int number_;
};

class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  std::uint64_t size() const;
  /// Returns how many bytes it read: fewer than asked for only at the end of the file.
  std::size_t read(std::uint64_t offset, std::span<char> into) const;

 private:
  Descriptor file_;
};

/// Marks a worker's files as being written, until it is destroyed or the process dies. A forked
/// child does not inherit it. On a file system without locks it excludes nobody.
class WorkerLock {
 public:
  /// Throws an `exists` error if another writer, in any process, holds it.
  explicit WorkerLock(const std::filesystem::path& path);
  ~WorkerLock();

  /// If that cannot be found out, whether the worker's files have changed of late.
  static bool may_be_held(const std::filesystem::path& path);

 private:
  Descriptor file_;
};

}  // namespace tensortap::detail
