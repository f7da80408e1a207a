#include "tensortap/store/layout.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "tensortap/store/file_system.h"

namespace tensortap::detail {
namespace {

constexpr std::string_view worker_prefix = "worker_";

std::string file_name(std::int64_t rank, std::int64_t number, FileKind kind) {
  return worker_name(rank) + "." + zero_padded(number, 6) +
         (kind == FileKind::segment ? ".tensortap" : ".tensortap-index");
}

std::uint32_t number_at(const std::string& name, std::size_t at) {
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
  return folder / file_name(rank, number, FileKind::segment);
}

std::filesystem::path WorkerFiles::index(std::int64_t number) const {
  return folder / file_name(rank, number, FileKind::index);
}

std::filesystem::path WorkerFiles::lock() const {
  return folder / (worker_name(rank) + ".tensortap-lock");
}

std::map<std::int64_t, std::set<std::int64_t>> list_files(const std::filesystem::path& folder,
                                                          FileKind kind) {
  std::map<std::int64_t, std::set<std::int64_t>> found;
  list_folder(folder, IfUnreadable::fail, [&](const std::filesystem::path& path) {
    const std::string name = path.filename().string();
    const std::int64_t rank = number_at(name, worker_prefix.size());
    const std::int64_t number = number_at(name, name.find('.') + 1);
    if (name == file_name(rank, number, kind)) found[rank].insert(number);
  });
  return found;
}

}  // namespace tensortap::detail
