#include "tensortap/recorder/setup.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/store/tensorboard/live_export.h"
#include "tensortap/store/writer.h"

namespace tensortap::detail {
namespace {

std::int64_t from_environment(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == 0) return otherwise;
  std::int32_t number = 0;
  const char* end = text + std::strlen(text);
  const auto [stop, error] = std::from_chars(text, end, number);
  if (error != std::errc{} || stop != end) {
    fail(Error::Kind::argument, "the variable ", name, " must be a whole number, not ", quote(text),
         ". Correct it or unset it.");
  }
  return number < 0 ? otherwise : number;  // Launchers set -1 for a job that is not distributed.
}

// Returns the names of the variables that hold the rank and the world size. torchrun may run within
// mpirun, and both within a SLURM job, so the innermost launcher comes first.
std::pair<const char*, const char*> variables_of_launcher() {
  constexpr std::array<std::pair<const char*, const char*>, 6> launchers{
      {{"RANK", "WORLD_SIZE"},
       {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
       {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
       {"PMI_RANK", "PMI_SIZE"},
       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
       {"SLURM_PROCID", "SLURM_NTASKS"}}};
  if (from_environment("RANK", -1) >= 0) return launchers[0];
  // The script of a batch job has SLURM's variables too, but only `srun` starts several tasks.
  const bool is_batch_script =
      std::getenv("SLURM_JOB_ID") != nullptr && std::getenv("SLURM_STEP_ID") == nullptr;
  const auto is_set = [&](const auto& names) {
    if (is_batch_script && std::string_view(names.first).starts_with("SLURM")) return false;
    return from_environment(names.first, -1) >= 0 && from_environment(names.second, -1) >= 0;
  };
  const auto* found = std::ranges::find_if(launchers, is_set);
  return found != launchers.end() ? *found : launchers[0];
}

bool has_own_schedule(const Options& options) {
  const SaveConfig& schedule = options.save_config;
  return schedule.save_interval || schedule.start_step != 0 || schedule.end_step ||
         schedule.save_steps || !schedule.mode_save_configs.empty();
}

bool differs_from_defaults(const Options& options) {
  return has_own_schedule(options) || options.reduction_config ||
         options.include_collections != Options().include_collections;
}

void check_needs_of_watch(const Setup& setup) {
  const Options& options = setup.options;
  const char* needy = options.snapshot                    ? "snapshot"
                      : setup.has_logger                  ? "log"
                      : has_action(options, Action::skip) ? "skipping updates"
                                                          : nullptr;
  if (needy != nullptr && !options.watch) {
    fail(Error::Kind::argument, needy, " needs the watch, which is off. Turn the watch on.");
  }
  if (has_action(options, Action::skip) && *setup.world_size > 1 && !setup.is_python) {
    fail(Error::Kind::argument,
         "a C++ program with several ranks cannot skip updates, since the hook cannot tell that "
         "all ranks would skip the same ones. Use a callback, and agree on the update yourself.");
  }
}

}  // namespace

Action action_on_nonfinite(const Options& options) {
  if (options.nonfinite_callback || options.on_nonfinite == OnNonFinite::warn) return Action::tell;
  return options.on_nonfinite == OnNonFinite::raise ? Action::raise : Action::skip;
}

Action action_on_spike(const Options& options) {
  if (options.spike_callback || options.on_spike.value_or(OnSpike::warn) == OnSpike::warn) {
    return Action::tell;
  }
  return options.on_spike == OnSpike::raise ? Action::raise : Action::skip;
}

Setup checked(Setup setup) {
  check(setup.options);
  setup.names_what_to_save |= differs_from_defaults(setup.options);
  if (Options& options = setup.options; options.save_interval) {
    if (has_own_schedule(options)) {
      fail(Error::Kind::argument,
           "save_interval and save_config both set the schedule. Put the interval into the "
           "SaveConfig, or drop save_config.");
    }
    options.save_config.save_interval = options.save_interval;
  }
  setup.has_logger |= static_cast<bool>(setup.options.log);
  setup.has_nonfinite_callback |= static_cast<bool>(setup.options.nonfinite_callback);
  setup.has_spike_callback |= static_cast<bool>(setup.options.spike_callback);
  const std::string folder = setup.out_dir.string();
  if (folder.empty()) fail(Error::Kind::argument, "out_dir is empty. Name a folder.");
  if (!setup.bucket && folder.find("://") != std::string::npos) {
    fail(Error::Kind::argument, "out_dir ", quote(folder),
         " is a URL. Name a local folder, and upload it with: tensortap sync FOLDER URL --follow");
  }
  if (setup.bucket && setup.options.export_tensorboard && !setup.options.tensorboard_dir) {
    fail(Error::Kind::argument,
         "TensorBoard events cannot go to a bucket. Name a local folder in "
         "tensorboard_dir.");
  }
  if (!setup.rank || !setup.world_size) {
    const auto [rank, size] = variables_of_launcher();
    if (!setup.rank && std::string_view(rank) != "RANK") setup.guessed_rank_from = rank;
    if (!setup.rank) setup.rank = from_environment(rank, 0);
    if (!setup.world_size) setup.world_size = from_environment(size, 1);
  }
  setup.world_size = std::max(*setup.world_size, *setup.rank + 1);
  check_needs_of_watch(setup);
  return setup;
}

std::optional<WriterOptions> writer_options(const Setup& setup) {
  const Options& options = setup.options;
  const bool all = options.include_workers == Workers::all;
  if (options.dry_run || (!all && *setup.rank != 0)) return std::nullopt;
  auto tensorboard_dir = options.tensorboard_dir;
  if (options.export_tensorboard && !tensorboard_dir) {
    tensorboard_dir = default_tensorboard_dir(setup.out_dir);
  }
  const LogOptions log{.folder = setup.out_dir,
                       .header = {.rank = *setup.rank,
                                  .world_size = *setup.world_size,
                                  .writers = all ? *setup.world_size : 1},
                       .overwrite = options.overwrite,
                       .resume_from_step = options.resume_from_step,
                       .max_bytes = options.max_bytes};
  WriterOptions writer{.log = log,
                       .tensorboard_dir = tensorboard_dir,
                       .max_queue_bytes = static_cast<std::size_t>(options.max_queue_bytes),
                       .patience = setup.patience,
                       .interrupted = setup.interrupted};
  if (setup.bucket) {
    constexpr std::uint64_t queues_in_a_spool = 4;
    constexpr std::uint64_t min_spool_bytes = std::uint64_t{1} << 20;
    // A segment leaves the spool only once it has ended, so the spool must hold several.
    constexpr std::uint64_t segments_in_a_spool = 8;
    const std::uint64_t queue = std::min<std::uint64_t>(writer.max_queue_bytes, max_count);
    const std::uint64_t bytes = std::max(queues_in_a_spool * queue, min_spool_bytes);
    writer.spool = {setup.bucket->uploader_socket, bytes};
    writer.log.url = setup.out_dir.string();
    writer.log.bucket = setup.bucket->bucket;
    writer.log.folder = setup.bucket->spool;
    writer.log.limits.bytes = std::min(writer.log.limits.bytes, bytes / segments_in_a_spool);
  }
  return writer;
}

}  // namespace tensortap::detail
