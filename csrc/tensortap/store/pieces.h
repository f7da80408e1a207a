#pragma once

// A bucket cannot append to a file, so a file that is still growing is uploaded in pieces, which
// are named `<file>.<first byte>-<end>`. These functions see such pieces as one file, in a bucket
// and in a copy of it. If the file itself exists, they ignore its pieces.

#include "tensortap/store/file_system.h"

namespace tensortap::detail {

/// Returns the name of the file that `name` is a piece of, or `name` if it is no piece.
std::string_view without_piece_suffix(std::string_view name);

std::optional<FileStatus> joined_status(FileSystem& system, const std::filesystem::path& path);

/// The bytes of a missing piece read as zeros, so that a reader finds them damaged.
std::unique_ptr<InputFile> open_joined(FileSystem& system, const std::filesystem::path& path);

}  // namespace tensortap::detail
