#include "tensortap/store/bucket.h"

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

namespace fs = std::filesystem;

class Object final : public InputFile {
 public:
  Object(Bucket& bucket, fs::path path, std::uint64_t size)
      : bucket_(bucket), path_(std::move(path)), size_(size) {}

  std::uint64_t size() const override { return size_; }

  std::size_t read(std::uint64_t offset, std::span<char> into) const override {
    into = into.first(std::min<std::uint64_t>(into.size(), size_ - std::min(offset, size_)));
    if (into.empty() || bucket_.fetch_range(path_.string(), offset, into)) return into.size();
    bucket_.forget_listings();
    throw FileReplacedError(path_);
  }

 private:
  Bucket& bucket_;
  fs::path path_;
  std::uint64_t size_;
};

}  // namespace

const Bucket::Listing& Bucket::listing_of(const fs::path& folder) {
  const auto known = listings_.find(folder.string());
  if (known != listings_.end()) return known->second;
  return listings_.emplace(folder.string(), fetch_listing(folder.string())).first->second;
}

void Bucket::list(const fs::path& folder, std::string_view prefix, IfUnreadable /*policy*/,
                  const Visit& visit) {
  const Listing& listing = listing_of(folder);
  Paths paths;  // A copy, because `visit` may make the bucket forget the listing.
  for (auto entry = listing.lower_bound(prefix);
       entry != listing.end() && entry->first.starts_with(prefix); ++entry) {
    paths.push_back(folder / entry->first);
  }
  std::ranges::for_each(paths, visit);
}

std::optional<FileStatus> Bucket::status(const fs::path& path) {
  const Listing& listing = listing_of(path.parent_path());
  const auto found = listing.find(path.filename().string());
  return found == listing.end() ? std::nullopt : std::optional(found->second);
}

std::unique_ptr<InputFile> Bucket::open(const fs::path& path) {
  const auto found = status(path);
  if (!found) fail(Error::Kind::storage, "cannot read ", quote(path.string()), ": it is missing.");
  return std::make_unique<Object>(*this, path, found->size);
}

// In a bucket, the lock file is the uploader's heartbeat. It is emptied when the worker has ended.
bool Bucket::is_locked(const fs::path& lock) {
  const auto found = status(lock);
  return found && found->size > 0 && is_beating(lock.string(), found->modified);
}

}  // namespace tensortap::detail
