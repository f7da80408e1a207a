#pragma once

// Each fuzz target turns its input into a run's files, and then reads them as a user would.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace fuzz {

/// Runs one input. Each target defines this function.
void run(std::string_view input);

/// Returns the text before the first `separator`, and removes both from `input`.
std::string_view take(std::string_view& input, std::string_view separator);

std::string read_file(const std::string& path);
/// Writes one file. `name` is its path within the run.
void write_file(const std::string& name, std::string_view bytes);
/// Writes frames with valid checksums, which a fuzzer could not guess. In `frames`, a line `--`
/// ends a frame, and a line `++` begins its payload.
void write_frames(const std::string& name, std::string_view frames);

/// Reads everything that the run holds. Any exception other than tensortap::Error is a failure.
void read_run();

}  // namespace fuzz
