#pragma once

// The names of a run's files.

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>

namespace tensortap::detail {

/// Returns the number with leading zeros, so that file names sort by it.
std::string zero_padded(std::int64_t number, std::size_t width);

/// Returns "worker_<rank>".
std::string worker_name(std::int64_t rank);

/// Gives the paths of one worker's files. Its segments are numbered from 0, and each finished
/// segment has an index file.
struct WorkerFiles {
  std::filesystem::path folder;
  std::int64_t rank = 0;

  std::filesystem::path segment(std::int64_t number) const;
  std::filesystem::path index(std::int64_t number) const;
  std::filesystem::path lock() const;
};

enum class FileKind : std::uint8_t { segment, index };

/// Returns the numbers of each rank's files of this kind, and ignores all other files. Throws if
/// the folder cannot be listed.
std::map<std::int64_t, std::set<std::int64_t>> list_files(const std::filesystem::path& folder,
                                                          FileKind kind);

}  // namespace tensortap::detail
