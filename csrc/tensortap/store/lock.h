#pragma once

#include <filesystem>

#include "tensortap/store/file.h"

namespace tensortap::detail {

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
