#pragma once

#include <chrono>
#include <map>
#include <string>

#include "tensortap/store/file_system.h"

namespace tensortap::detail {

/// Presents a bucket as a file system whose paths are URLs. A frontend makes the requests.
class Bucket : public FileSystem {
 public:
  /// The objects and the folders directly below a prefix, by name.
  using Listing = std::map<std::string, FileStatus, std::less<>>;

  void list(const std::filesystem::path& folder, std::string_view prefix, IfUnreadable policy,
            const Visit& visit) override;
  std::optional<FileStatus> status(const std::filesystem::path& path) override;
  std::unique_ptr<InputFile> open(const std::filesystem::path& path) override;
  bool is_locked(const std::filesystem::path& lock) override;
  bool is_remote() const override { return true; }
  void forget_listings() override { listings_.clear(); }

  virtual Listing fetch_listing(const std::string& folder) = 0;
  /// Fills `into` and returns true, or returns false if the object is gone or has become shorter.
  virtual bool fetch_range(const std::string& path, std::uint64_t offset, std::span<char> into) = 0;
  /// Whether an uploader is still renewing the heartbeat that it last wrote at `written`.
  virtual bool is_beating(const std::string& path, FileTime written) = 0;

 private:
  const Listing& listing_of(const std::filesystem::path& folder);

  std::map<std::string, Listing> listings_;
};

}  // namespace tensortap::detail
