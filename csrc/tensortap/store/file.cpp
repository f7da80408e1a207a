#include "tensortap/store/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

class RealFile final : public OutputFile {
 public:
  explicit RealFile(const std::filesystem::path& path)
      : file_(path, O_WRONLY | O_CREAT | O_EXCL, "create") {}

  std::size_t write_some(std::string_view bytes) override {
    const auto written =
        uninterrupted([&] { return ::write(file_.get(), bytes.data(), bytes.size()); });
    if (written == 0) errno = ENOSPC;  // As some FUSE file systems say it. Retrying would spin.
    if (written <= 0) file_.fail_to("write");
    size_ += written;
    if (size_ - advised_ >= cache_window) spare_the_cache();
    return static_cast<std::size_t>(written);
  }

  void sync() override {
    const bool failed = uninterrupted([&] { return ::fsync(file_.get()); }) < 0;
    // Some network and FUSE file systems have no sync.
    if (failed && errno != EINVAL && errno != ENOSYS && errno != ENOTSUP) file_.fail_to("sync");
  }

 private:
  static constexpr off_t cache_window = off_t{8} << 20;

  // Gigabytes that nobody reads would push the job's own data out of the page cache, and new pages
  // cost more than used ones. This starts their writing, without waiting, and drops what is
  // written.
  void spare_the_cache() {
    ::posix_fadvise(file_.get(), 0, size_, POSIX_FADV_DONTNEED);
    advised_ = size_;
  }

  Descriptor file_;
  off_t size_ = 0;
  off_t advised_ = 0;
};

class RealDisk final : public Disk {
  std::unique_ptr<OutputFile> create(const std::filesystem::path& path) override {
    return std::make_unique<RealFile>(path);
  }
};

}  // namespace

std::shared_ptr<Disk> real_disk() { return std::make_shared<RealDisk>(); }

Descriptor::Descriptor(std::filesystem::path path, int flags, std::string_view action)
    : path_(std::move(path)),
      // O_NONBLOCK, or opening a pipe that bears one of our names would hang.
      number_(uninterrupted(
          [&] { return ::open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666); })) {
  if (number_ < 0) fail_to(action);
}

Descriptor::~Descriptor() { ::close(number_); }

void Descriptor::fail_to(std::string_view action) const {
  const auto cause = std::generic_category().message(errno);
  fail(Error::Kind::storage, "cannot ", action, " ", quote(path_.string()), ": ", cause, ".");
}

InputFile::InputFile(const std::filesystem::path& path) : file_(path, O_RDONLY, "read") {}

std::uint64_t InputFile::size() const {
  struct stat status{};
  if (::fstat(file_.get(), &status) < 0) file_.fail_to("read");
  return static_cast<std::uint64_t>(status.st_size);
}

std::size_t InputFile::read(std::uint64_t offset, std::span<char> into) const {
  std::size_t done = 0;
  while (done < into.size()) {
    const auto got = uninterrupted([&] {
      return ::pread(file_.get(), &into[done], into.size() - done,
                     static_cast<off_t>(offset + done));
    });
    if (got < 0) file_.fail_to("read");
    if (got == 0) break;
    done += static_cast<std::size_t>(got);
  }
  return done;
}

}  // namespace tensortap::detail
