#include "tensortap/recorder/selection.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"

namespace tensortap::detail {
namespace {

constexpr std::int64_t default_interval = 100;
constexpr std::int64_t last_early_step = 64;

constexpr auto argument = Error::Kind::argument;

ModeSaveConfig checked(ModeSaveConfig config) {
  if (config.save_interval.value_or(1) < 1) {
    fail(argument, "save_interval must be 1 or more, not ", *config.save_interval,
         ". Use 1 to save at every step.");
  }
  if (config.start_step < 0)
    fail(argument, "start_step must be 0 or more, not ", config.start_step, ".");
  if (config.end_step && *config.end_step <= config.start_step) {
    fail(argument, "end_step (", *config.end_step, ") must be above start_step (",
         config.start_step, "), since end_step itself is not saved.");
  }
  if (auto& steps = config.save_steps; steps && !steps->empty()) {
    std::ranges::sort(*steps);
    if (steps->front() < 0)
      fail(argument, "save_steps must be 0 or more, not ", steps->front(), ".");
  }
  return config;
}

bool is_due_by(const ModeSaveConfig& config, std::int64_t step, bool inherited) {
  if (config.save_steps && std::ranges::binary_search(*config.save_steps, step)) return true;
  if (step < config.start_step || (config.end_step && step >= *config.end_step)) return false;
  if (config.save_interval) return step % *config.save_interval == 0;
  return inherited && !config.save_steps;
}

bool contains(const std::vector<std::string>& items, const std::string& item) {
  return std::ranges::find(items, item) != items.end();
}

ReductionConfig default_reductions(bool of_activation_layer, bool with_outliers) {
  ReductionConfig config{{ten_statistics().begin(), ten_statistics().end()}};
  config.reductions.emplace_back("histogram");
  if (of_activation_layer) config.reductions.emplace_back("dead_units");
  if (with_outliers)
    config.reductions.insert(config.reductions.end(), {"kurtosis", "abs_argmax", "exponents"});
  return config;
}

}  // namespace

Schedule::Schedule(const SaveConfig& config)
    : all_modes_(
          checked({config.save_interval, config.start_step, config.end_step, config.save_steps})) {
  for (const auto& [mode, own] : config.mode_save_configs) {
    if (mode == Mode::GLOBAL) {
      fail(argument,
           "mode_save_configs takes TRAIN, EVAL and PREDICT. For all modes, set the "
           "fields of the SaveConfig itself.");
    }
    by_mode_[index_of(mode)] = checked(own);
  }
}

bool Schedule::is_due(const Step& step, bool inherited) const {
  const bool due = is_due_by(all_modes_, step.number, inherited);
  const auto& own = by_mode_[index_of(step.mode)];
  return own ? is_due_by(*own, step.number, due) : due;
}

Selection::Selection(const Options& options, std::shared_ptr<const SavePolicy> policy,
                     bool uses_defaults)
    : policy_(std::move(policy)),
      uses_defaults_(uses_defaults),
      schedule_(options.save_config),
      reductions_(options.reduction_config),
      included_(options.include_collections) {
  for (const auto& [name, kinds, joins_defaults] : policy_->built_in()) {
    const bool always = name == "losses" || name == "scalars" || name == "default";
    if (name == "vitals") vitals_ = entries_.size();
    const bool by_default = joins_defaults ? uses_defaults : options.save_all;
    entries_.push_back({.config = {std::string(name)},
                        .kinds = kinds,
                        .enabled = always || by_default || contains(included_, std::string(name)),
                        .built_in = true,
                        .joins_defaults = joins_defaults});
  }
  set({"default", options.include_regex}, true);
}

Collection Selection::get(const std::string& name) { return find_or_add(name).config; }

void Selection::set(const Collection& collection, bool enable) {
  check(collection);
  Entry& entry = find_or_add(collection.name);
  entry.config = collection;
  const bool may_be_programs_own = entry.kinds == 0 || entry.joins_defaults;
  entry.enabled |= enable || (may_be_programs_own && !collection.include_regex.empty());
  entry.patterns =
      std::vector<Pattern>(collection.include_regex.begin(), collection.include_regex.end());
  entry.schedule =
      collection.save_config ? std::optional(Schedule(*collection.save_config)) : std::nullopt;
  specs_.clear();
  ++version_;
}

Selection::Entry& Selection::find_or_add(const std::string& name) {
  for (Entry& entry : entries_) {
    if (entry.config.name == name) return entry;
  }
  check_name(name, "a collection");
  return entries_.emplace_back(Entry{.config = {name}, .enabled = true});
}

std::vector<std::string> Selection::names() const {
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const Entry& entry : entries_) all.push_back(entry.config.name);
  return all;
}

bool Selection::knows_all_names() const {
  const auto known = names();
  return std::ranges::all_of(included_, [&](const auto& name) { return contains(known, name); });
}

void Selection::check_names() const {
  const auto known = names();
  for (const auto& name : included_) {
    if (contains(known, name)) continue;
    fail(Error::Kind::argument, "include_collections names ", quote(name),
         ", which is no collection.", suggestion(name, known), " There are ",
         quote_some(known, known.size()),
         ". Add one of your own with add_collection, before the first step.");
  }
}

bool Selection::Entry::holds_by_kind(const TensorInfo& info, const Traits& traits) const {
  if (!built_in || traits.only_by_regex) return false;
  if (config.name == "losses") return traits.is_loss;
  if (joins_defaults && !has_default_members()) return false;
  if (config.name == "model_inputs") return traits.is_model_input;
  if ((kinds & bit(info.kind)) == 0) return false;
  if (info.kind == TensorKind::output) return !traits.is_loss;
  return info.kind != TensorKind::parameter || traits.is_bias == (config.name == "biases");
}

CollectionSet& Selection::classify(TensorInfo& info, const Traits& traits) {
  const auto matches = [&](const Pattern& pattern) {
    return pattern.matches(info.name) || std::ranges::any_of(info.aliases, [&](const auto& name) {
             return pattern.matches(name);
           });
  };
  info.collections.clear();
  std::vector<std::size_t> enabled;
  const bool may_join = (policy_->kinds() & bit(info.kind)) != 0;
  for (std::size_t i = 0; may_join && i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (!entry.holds_by_kind(info, traits) && !contains(traits.collections, entry.config.name) &&
        std::ranges::none_of(entry.patterns, matches)) {
      continue;
    }
    entry.joined = true;
    info.collections.push_back(entry.config.name);
    if (entry.enabled) enabled.push_back(i);
  }
  const bool activation = traits.of_activation_layer;
  return sets_.try_emplace({enabled, activation}, CollectionSet{enabled, activation}).first->second;
}

bool Selection::may_save(TensorKind kind) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return (entry.possible_kinds() & policy_->kinds() & bit(kind)) != 0;
  });
}

bool Selection::has_patterns() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) { return !entry.patterns.empty(); });
}

bool Selection::asks_for_optimizer() const {
  return contains(included_, "optimizer_state") || contains(included_, "updates");
}

std::vector<std::string> Selection::empty_collections() const {
  std::vector<std::string> empty;
  for (const Entry& entry : entries_) {
    const bool expects_members = !entry.built_in || !entry.patterns.empty();
    if (entry.enabled && expects_members && !entry.joined) empty.push_back(entry.config.name);
  }
  return empty;
}

bool Selection::is_due(const Entry& entry, Step step) const {
  const bool follows_skip = step.mode == Mode::TRAIN && step.number == skipped_.second;
  for (const auto first = follows_skip ? skipped_.first : step.number; step.number >= first;
       --step.number) {
    const bool by_hook =
        schedule_.is_due(step, is_early(step) || step.number % default_interval == 0);
    if (entry.schedule ? entry.schedule->is_due(step, by_hook) : by_hook) return true;
  }
  return false;
}

bool Selection::is_early(const Step& step) const {
  return uses_defaults_ && step.number <= last_early_step &&
         std::has_single_bit(static_cast<std::uint64_t>(step.number));
}

bool Selection::saves_vitals(const Step& step) const {
  if (!vitals_) return false;
  const Entry& entry = entries_[*vitals_];
  return entry.has_default_members() && (!entry.schedule || is_due(entry, step));
}

Kinds Selection::due_kinds(const Step& step) const {
  Kinds kinds = 0;
  for (const Entry& entry : entries_) {
    if (entry.enabled && is_due(entry, step)) kinds |= entry.possible_kinds();
  }
  return kinds & policy_->kinds();
}

void Selection::begin_step(const Step& step) {
  for (Entry& entry : entries_) {
    entry.due = is_due(entry, step);
    if (entry.joins_defaults && entry.config.name == "model_inputs") {
      are_model_inputs_due_ = entry.due && entry.has_default_members();
    }
    if (entry.built_in && entry.config.name == "losses") {
      losses_ = {.due = entry.due || !entry.schedule, .raw = true};
    }
  }
  due_kinds_ = due_kinds(step);
  ++step_;
}

const SaveSpec& Selection::spec(CollectionSet& set) {
  if (std::exchange(set.spec_step, step_) == step_) return set.spec;
  Key key{{}, set.of_activation_layer};
  for (const auto i : set.collections) {
    if (entries_[i].due) key.first.push_back(i);
  }
  return set.spec = shared_spec(key);
}

const SaveSpec& Selection::spec_at(const CollectionSet& set, const Step& step) {
  Key key{set.collections, set.of_activation_layer};
  std::erase_if(key.first, [&](std::size_t i) { return !is_due(entries_[i], step); });
  return shared_spec(key);
}

// Equal specs share one Request, so that a segment stores it only once.
const SaveSpec& Selection::shared_spec(const Key& key) {
  auto known = specs_.find(key);
  if (known == specs_.end()) known = specs_.emplace(key, combine(key.first, key.second)).first;
  return known->second;
}

SaveSpec Selection::combine(const std::vector<std::size_t>& due, bool of_activation_layer) const {
  SaveSpec spec{.due = !due.empty()};
  std::vector<std::string> names;
  for (const auto i : due) {
    const auto config = entries_[i].config.reduction_config.value_or(
        reductions_.value_or(default_reductions(of_activation_layer, uses_defaults_)));
    spec.raw |= config.save_raw_tensor;
    names.insert(names.end(), config.reductions.begin(), config.reductions.end());
  }
  if (!names.empty()) spec.request = std::make_shared<const Request>(names);
  return spec;
}

}  // namespace tensortap::detail
