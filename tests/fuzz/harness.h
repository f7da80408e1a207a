#pragma once

// A target turns its input into a run's files, and reads them as a user would.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace fuzz {

/// Each target defines it.
void run(std::string_view input);

/// Takes what comes before the first `separator` off `input`, and the separator too.
std::string_view take(std::string_view& input, std::string_view separator);

std::string read_file(const std::string& path);
/// `name` is a path within the run.
void write_file(const std::string& name, std::string_view bytes);
/// Frames with sound checksums, which no fuzzer would guess. In `frames`, a line `--` ends a frame,
/// and a line `++` begins its payload.
void write_frames(const std::string& name, std::string_view frames);

/// Asks the run for all that it has. Any exception but a tensortap::Error is a failure.
void read_run();

}  // namespace fuzz
