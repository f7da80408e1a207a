#pragma once

// The options of a recording. docs/recording.md describes them.

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensortap/base/finding.h"
#include "tensortap/base/mode.h"

namespace tensortap {

/// The schedule of one mode. Its fields mean what they do in SaveConfig.
struct ModeSaveConfig {
  std::optional<std::int64_t> save_interval{};
  std::int64_t start_step = 0;
  std::optional<std::int64_t> end_step{};
  std::optional<std::vector<std::int64_t>> save_steps{};
};

/// When to save: at `save_steps`, and at the multiples of `save_interval` from `start_step` up to
/// but not including `end_step`. If neither steps nor an interval is set, a collection uses the
/// hook's schedule, and the hook uses an interval of 100. If a program leaves the schedule, the
/// reductions and the collections at their defaults, steps 1, 2, 4 and so on to 64 are saved too.
struct SaveConfig {
  std::optional<std::int64_t> save_interval{};
  std::int64_t start_step = 0;
  std::optional<std::int64_t> end_step{};
  std::optional<std::vector<std::int64_t>> save_steps{};
  std::map<Mode, ModeSaveConfig> mode_save_configs{};
};

/// What to save of a tensor. Its shape and dtype are always saved.
struct ReductionConfig {
  std::vector<std::string> reductions{};
  bool save_raw_tensor = false;
  bool save_shape = false;
};

/// A group of tensors, whose settings override the hook's.
struct Collection {
  std::string name{};
  std::vector<std::string> include_regex{};
  std::optional<ReductionConfig> reduction_config{};
  std::optional<SaveConfig> save_config{};
};

/// Which ranks of a distributed job save tensors.
enum class Workers : std::uint8_t { all, one };

/// What the watch does when it finds a NaN or an Inf, besides storing the finding. With `skip` it
/// warns, and `Hook::step_optimizer` leaves out the update.
enum class OnNonFinite : std::uint8_t { warn, raise, skip };

/// The same for a spike of the loss or of the gradient norm.
enum class OnSpike : std::uint8_t { warn, raise, skip };

/// The numbers that the option `log` is given for one step, by name.
using Metrics = std::map<std::string, double>;

/// How closely the watch looks for NaN and Inf. Assign true, false, "light" or "full" to it. True
/// means full on the CPU and light on an accelerator.
class WatchOption {
 public:
  // NOLINTBEGIN(*-explicit-*): they let `.watch = false` and `.watch = "light"` compile.
  constexpr WatchOption(bool on = true) : on_(on) {}
  /// Throws an Error for any other word.
  template <std::convertible_to<std::string_view> Text>
  WatchOption(const Text& depth) : light_(parse_is_light(depth)) {}
  /// Whether the watch is on.
  constexpr operator bool() const { return on_; }
  // NOLINTEND(*-explicit-*)

  /// Whether to use the light watch for a model on this kind of device.
  constexpr bool is_light(bool on_accelerator) const { return light_.value_or(on_accelerator); }

 private:
  static bool parse_is_light(std::string_view depth);

  bool on_ = true;
  std::optional<bool> light_{};
};

/// The options of a Hook.
struct Options {
  SaveConfig save_config{};
  /// The default is the ten statistics and a histogram, plus dead_units for activation layers.
  std::optional<ReductionConfig> reduction_config{};
  std::vector<std::string> include_collections{"outputs", "weights", "biases", "gradients",
                                               "activation_gradients"};
  std::vector<std::string> include_regex{};
  bool save_all = false;
  WatchOption watch = true;
  OnNonFinite on_nonfinite = OnNonFinite::warn;
  /// If this is set, the watch calls it with the finding and ignores `on_nonfinite`.
  std::function<void(const Finding&)> nonfinite_callback{};
  bool export_tensorboard = false;
  std::optional<std::filesystem::path> tensorboard_dir{};
  Workers include_workers = Workers::all;
  bool overwrite = false;
  std::optional<std::int64_t> resume_from_step{};
  std::int64_t max_queue_bytes = std::int64_t{512} << 20;
  std::optional<std::int64_t> max_bytes{};
  bool dry_run = false;
  /// `std::nullopt` turns the detection of spikes off.
  std::optional<OnSpike> on_spike = OnSpike::warn;
  /// If this is set, the watch calls it with each spike's finding, in place of that action.
  std::function<void(const Finding&)> spike_callback{};
  /// Whether an incident also saves its step's batches and weights, for `tensortap.replay`.
  bool snapshot = false;
  std::int64_t max_snapshots = 3;
  std::int64_t max_snapshot_bytes = std::int64_t{2} << 30;
  /// If this is set, it is called once in each TRAIN step, with the vitals and any incident.
  std::function<void(const Metrics& metrics, std::int64_t step)> log{};
  /// Saves every nth step, in place of `save_config`. All else stays as it is by default.
  std::optional<std::int64_t> save_interval{};
};

}  // namespace tensortap
