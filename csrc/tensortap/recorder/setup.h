#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tensortap/base/options.h"
#include "tensortap/recorder/naming.h"
#include "tensortap/recorder/selection.h"

namespace tensortap::detail {

class FileSystem;
struct WriterOptions;

/// What a frontend provides to record to a bucket. See Note [Recording to a bucket].
struct BucketSetup {
  std::shared_ptr<FileSystem> bucket;  ///< It is read only while the recording is being opened.
  std::filesystem::path spool;
  int uploader_socket = -1;
};

/// The user's options for a recording, and what the frontend adds to them.
struct Setup {
  std::filesystem::path out_dir;
  std::optional<BucketSetup> bucket;  ///< It is set if `out_dir` is a URL.
  Options options;
  /// By default they come from the variables of torchrun, MPI or SLURM, or else are 0 and 1.
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> world_size;
  /// The variable of MPI or SLURM that gave the rank. Their tasks may also be unrelated jobs.
  std::string guessed_rank_from;

  std::shared_ptr<Naming> naming = std::make_shared<Naming>();
  std::shared_ptr<const StepPolicy> step_policy = std::make_shared<StepPolicy>();
  std::shared_ptr<const SavePolicy> save_policy = std::make_shared<SavePolicy>();

  /// Whether the program has named its schedule, its reductions or its collections. It then gets
  /// just those. `checked` sets it if one of them differs from its default.
  bool names_what_to_save = false;
  /// Whether the user has given a function for `log`, `on_nonfinite` and `on_spike`. `checked` sets
  /// them for the functions of C++.
  bool has_logger = false;
  bool has_nonfinite_callback = false;
  bool has_spike_callback = false;

  /// False for a framework other than torch, whose steps cannot be replayed.
  bool can_take_snapshots = true;
  /// Whether advice should be written for a program in Python, and not for one in C++.
  bool is_python = false;
  /// Completes "If they do run, ..." in the warning about tensors that were selected but never
  /// recorded. A frontend that gives no advice gets no such warning.
  std::optional<std::string> advice_for_unseen_modules;
  /// How long a call waits for a disk or a device that makes no progress.
  std::chrono::milliseconds patience = std::chrono::seconds(60);
  /// Polled during such a wait, with the recorder's lock held, so it may only read a flag. True
  /// ends the wait, so that Ctrl-C works.
  std::function<bool()> interrupted;
};

/// What is done about an incident, besides storing its finding.
enum class Action : std::uint8_t { tell, raise, skip };

Action action_on_nonfinite(const Options& options);
Action action_on_spike(const Options& options);
inline bool has_action(const Options& options, Action action) {
  return action_on_nonfinite(options) == action || action_on_spike(options) == action;
}

/// Throws an argument error for a wrong option, and fills in the rank and the world size.
Setup checked(Setup setup);

/// Returns nothing if this rank writes no files. The setup must have been checked.
std::optional<WriterOptions> writer_options(const Setup& setup);

}  // namespace tensortap::detail
