#pragma once

// File I/O. Failures throw a storage error that names the file.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace tensortap::detail {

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

}  // namespace tensortap::detail
