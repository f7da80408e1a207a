#include "tensortap/store/layout.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "tensortap/store/pieces.h"

namespace tensortap::detail {
namespace {

constexpr std::string_view worker_prefix = "worker_";

std::string file_name(std::int64_t rank, std::int64_t number, const char* suffix = "") {
  return worker_name(rank) + "." + zero_padded(number, 6) + ".tensortap" + suffix;
}

std::uint32_t number_at(std::string_view name, std::size_t at) {
  std::uint32_t number = 0;
  std::from_chars(name.data() + std::min(at, name.size()), name.data() + name.size(), number);
  return number;
}

}  // namespace

std::string zero_padded(std::int64_t number, std::size_t width) {
  const std::string digits = std::to_string(number);
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

std::string worker_name(std::int64_t rank) {
  return std::string(worker_prefix) + std::to_string(rank);
}

std::filesystem::path WorkerFiles::segment(std::int64_t number) const {
  return folder / file_name(rank, number);
}

std::filesystem::path WorkerFiles::arrays(std::int64_t number) const {
  return folder / file_name(rank, number, "-arrays");
}

std::filesystem::path WorkerFiles::draft(std::int64_t number) const {
  return folder / file_name(rank, number, "-draft");
}

std::filesystem::path WorkerFiles::index(std::int64_t number) const {
  return folder / file_name(rank, number, "-index");
}

std::filesystem::path WorkerFiles::lock() const {
  return folder / (worker_name(rank) + ".tensortap-lock");
}

std::filesystem::path WorkerFiles::end_marker(std::int64_t number) const {
  return folder / file_name(rank, number, "-end");
}

bool WorkerFiles::has_traces_of(std::int64_t number) const {
  return system->exists(end_marker(number)) || system->exists(index(number)) ||
         system->exists(arrays(number));
}

Paths WorkerFiles::existing() const {
  const std::string prefix = worker_name(rank) + ".";
  Paths paths;
  system->list(folder, prefix, IfUnreadable::fail, [&](const std::filesystem::path& path) {
    const std::string own = path.filename().string();
    const auto name = without_piece_suffix(own);
    for (const char* suffix : {"", "-arrays", "-draft", "-end", "-index"}) {
      if (name == file_name(rank, number_at(name, prefix.size()), suffix)) paths.push_back(path);
    }
  });
  return paths;
}

SegmentNumbers list_segments(const std::filesystem::path& folder, FileSystem& system) {
  SegmentNumbers found;
  system.list(folder, "", IfUnreadable::fail, [&](const std::filesystem::path& path) {
    const std::string own = path.filename().string();
    const auto name = without_piece_suffix(own);
    const std::int64_t rank = number_at(name, worker_prefix.size());
    const std::int64_t number = number_at(name, name.find('.') + 1);
    if (name != file_name(rank, number) || found[rank].contains(number)) return;
    // A stray file may be named like a piece of a segment that does not exist.
    if (name == own || joined_status(system, folder / name)) found[rank].insert(number);
  });
  std::erase_if(found, [](const auto& entry) { return entry.second.empty(); });
  return found;
}

}  // namespace tensortap::detail
