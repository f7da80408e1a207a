#pragma once

// The names of a run's files.

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "tensortap/store/file_system.h"

namespace tensortap::detail {

/// Returns the number with leading zeros, so that file names sort by it.
std::string zero_padded(std::int64_t number, std::size_t width);

/// Returns "worker_<rank>".
std::string worker_name(std::int64_t rank);

/// Gives the paths of one worker's files. Its segments are numbered from 0.
struct WorkerFiles {
  std::filesystem::path folder;
  std::int64_t rank = 0;
  std::shared_ptr<FileSystem> system = local_file_system();

  std::filesystem::path segment(std::int64_t number) const;
  /// Holds the segment's raw values, histograms and other vectors.
  std::filesystem::path arrays(std::int64_t number) const;
  /// The sorted form of the segment, until it is complete and takes the segment's name.
  std::filesystem::path draft(std::int64_t number) const;
  /// An empty file, which says that the segment will not change any more.
  std::filesystem::path end_marker(std::int64_t number) const;
  /// Only format 1 has index files.
  std::filesystem::path index(std::int64_t number) const;
  std::filesystem::path lock() const;

  /// Whether a file shows that this segment has existed.
  bool has_traces_of(std::int64_t number) const;
  /// Returns the paths of all these files that exist, and of their pieces, except for the lock.
  Paths existing() const;
};

/// For each rank, the numbers of its segments.
using SegmentNumbers = std::map<std::int64_t, std::set<std::int64_t>>;

/// Throws if the folder cannot be listed.
SegmentNumbers list_segments(const std::filesystem::path& folder,
                             FileSystem& system = *local_file_system());

}  // namespace tensortap::detail
