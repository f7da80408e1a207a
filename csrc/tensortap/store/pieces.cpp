#include "tensortap/store/pieces.h"

#include <algorithm>
#include <charconv>
#include <memory>
#include <tuple>
#include <utility>

namespace tensortap::detail {
namespace {

namespace fs = std::filesystem;

// A segment's files are hardly larger. A piece beyond such a gap is a stray file.
constexpr std::uint64_t most_missing_bytes = std::uint64_t{1} << 30;

struct Piece {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  fs::path path;
};

std::optional<Piece> parse_range(std::string_view text) {
  Piece piece;
  const char* const stop = std::to_address(text.end());
  const auto first = std::from_chars(std::to_address(text.begin()), stop, piece.begin);
  if (first.ec != std::errc{} || first.ptr == stop || *first.ptr != '-') return std::nullopt;
  const auto second = std::from_chars(first.ptr + 1, stop, piece.end);
  if (second.ec != std::errc{} || second.ptr != stop || piece.end <= piece.begin) {
    return std::nullopt;
  }
  return piece;
}

// Returns the pieces in order. It leaves out those that have been merged into a larger one.
std::vector<Piece> pieces_of(FileSystem& system, const fs::path& file) {
  const std::string prefix = file.filename().string() + ".";
  std::vector<Piece> all;
  system.list(file.parent_path(), prefix, IfUnreadable::skip, [&](const fs::path& path) {
    auto piece = parse_range(std::string_view(path.filename().native()).substr(prefix.size()));
    const auto status = piece ? system.status(path) : std::nullopt;
    if (!status) return;
    piece->path = path;
    piece->end = piece->begin + std::min(status->size, piece->end - piece->begin);
    all.push_back(std::move(*piece));
  });
  std::ranges::sort(all, [](const Piece& a, const Piece& b) {
    return std::tie(a.begin, b.end) < std::tie(b.begin, a.end);
  });
  std::vector<Piece> kept;
  std::uint64_t room = most_missing_bytes;
  for (Piece& piece : all) {
    const std::uint64_t end = kept.empty() ? 0 : kept.back().end;
    const std::uint64_t gap = piece.begin - std::min(piece.begin, end);
    if (gap > room) break;
    room -= gap;
    if (piece.end > end) kept.push_back(std::move(piece));
  }
  return kept;
}

class JoinedFile final : public InputFile {
 public:
  JoinedFile(FileSystem& system, std::vector<Piece> pieces)
      : system_(system), pieces_(std::move(pieces)) {}

  std::uint64_t size() const override { return pieces_.back().end; }

  std::size_t read(std::uint64_t offset, std::span<char> into) const override {
    into = into.first(std::min<std::uint64_t>(into.size(), size() - std::min(offset, size())));
    std::ranges::fill(into, 0);
    const std::uint64_t end = offset + into.size();
    for (auto piece = std::ranges::upper_bound(pieces_, offset, {}, &Piece::end);
         piece != pieces_.end() && piece->begin < end; ++piece) {
      if (!system_.exists(piece->path)) throw FileReplacedError(piece->path);
      const std::uint64_t from = std::max(offset, piece->begin);
      system_.open(piece->path)
          ->read(from - piece->begin,
                 into.subspan(from - offset, std::min(end, piece->end) - from));
    }
    return into.size();
  }

 private:
  FileSystem& system_;
  std::vector<Piece> pieces_;
};

}  // namespace

std::string_view without_piece_suffix(std::string_view name) {
  const auto dot = name.rfind('.');
  return dot != std::string::npos && parse_range(name.substr(dot + 1)) ? name.substr(0, dot) : name;
}

std::optional<FileStatus> joined_status(FileSystem& system, const fs::path& path) {
  if (const auto whole = system.status(path)) return whole;
  const auto pieces = pieces_of(system, path);
  auto status = pieces.empty() ? std::nullopt : system.status(pieces.back().path);
  if (status) status->size = pieces.back().end;
  return status;
}

std::unique_ptr<InputFile> open_joined(FileSystem& system, const fs::path& path) {
  auto pieces = system.exists(path) ? std::vector<Piece>{} : pieces_of(system, path);
  if (pieces.empty()) return system.open(path);
  return std::make_unique<JoinedFile>(system, std::move(pieces));
}

}  // namespace tensortap::detail
