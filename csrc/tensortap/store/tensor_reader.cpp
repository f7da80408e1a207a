#include "tensortap/store/tensor_reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <ranges>
#include <set>

#include "tensortap/base/text.h"
#include "tensortap/stats/reduce.h"
#include "tensortap/store/answers.h"
#include "tensortap/store/merging.h"

namespace tensortap::detail {
namespace {

/// Recognizes equal tensors by their shape and statistics.
class EqualTensors {
 public:
  /// Returns false if an equal tensor was added before.
  bool add(std::vector<std::int64_t> shape, const Summary& summary) {
    auto& exact = shape;
    exact.insert(exact.end(), {summary.finite, summary.nans, summary.infs, summary.zeros,
                               std::bit_cast<std::int64_t>(summary.min + 0.0),
                               std::bit_cast<std::int64_t>(summary.max + 0.0)});
    auto& alike = seen_[exact];
    // Compare sums with a tolerance, because devices add in different orders.
    const auto is_near = [&](double a, double b) {
      return a == b || std::abs(a - b) <= 1e-6 * summary.l1;
    };
    for (const Summary& other : alike) {
      if (is_near(other.l1, summary.l1) && is_near(other.sum, summary.sum)) return false;
    }
    alike.push_back(summary);
    return true;
  }

 private:
  std::map<std::vector<std::int64_t>, std::vector<Summary>> seen_;
};

bool is_all(const Scope& scope) { return scope.worker == "all"; }

void refuse_all(const Scope& scope) {
  if (is_all(scope)) {
    fail(Error::Kind::argument, "raw values are not merged across workers. Name one worker.");
  }
}

std::string nearest_steps(const std::vector<std::int64_t>& steps, std::int64_t step) {
  if (steps.empty()) return " It has no step in that mode.";
  const auto after = std::ranges::lower_bound(steps, step);
  if (after == steps.end()) return concat(" Its last step is ", steps.back(), ".");
  if (after == steps.begin()) return concat(" Its first step is ", steps.front(), ".");
  return concat(" Its nearest steps are ", *std::prev(after), " and ", *after, ".");
}

}  // namespace

std::string describe_damage(const std::string& tensor, const WorkerLog& worker,
                            const WorkerLog::Location& location) {
  const Step& step = location.end.step;
  return concat("the record of ", quote(tensor), " at ", name_of(step.mode), " step ", step.number,
                ", in ", worker.file_of(location), ", is damaged.");
}

TensorReader::TensorReader(std::shared_ptr<RunReader> run, const std::string& name)
    : run_(std::move(run)), info_(run_->tensor(name)) {}

Mode TensorReader::default_mode() const {
  const auto holders = workers_of({});
  for (const Mode mode : step_modes) {
    const auto has_mode = [&](const WorkerLog* worker) {
      return worker->tensor(info_.name)->in_mode[index_of(mode)];
    };
    if (std::ranges::any_of(holders, has_mode)) return mode;
  }
  return Mode::GLOBAL;
}

Mode TensorReader::mode_of(const Scope& scope) const {
  return scope.mode ? *scope.mode : default_mode();
}

// Returns the workers that have the tensor, or only the one that the scope names.
std::vector<WorkerLog*> TensorReader::workers_of(const Scope& scope) const {
  const bool any = !scope.worker || is_all(scope);
  bool known = any;
  std::vector<WorkerLog*> chosen;
  for (auto& worker : run_->workers_ | std::views::values) {
    if (!any && worker.name() != *scope.worker) continue;
    known = true;
    if (worker.tensor(info_.name) != nullptr) chosen.push_back(&worker);
  }
  if (known) return chosen;
  const auto names = run_->workers();
  if (std::ranges::find(names, *scope.worker) != names.end()) return workers_of(scope);
  fail(Error::Kind::not_found, "the run has no worker ", quote(*scope.worker), ". It has ",
       quote_some(names), ".");
}

std::vector<std::int64_t> TensorReader::steps(const Scope& scope) const {
  run_->refresh();
  const Mode mode = mode_of(scope);
  std::vector<std::int64_t> numbers;
  for (auto* worker : workers_of(scope)) {
    run_->use(*worker).for_each_location(
        *worker->tensor(info_.name), mode,
        [&](const auto& location) { numbers.push_back(location.end.step.number_in(mode)); });
    if (!std::ranges::is_sorted(numbers)) std::ranges::sort(numbers);
    numbers.erase(std::ranges::unique(numbers).begin(), numbers.end());
  }
  return numbers;
}

std::vector<TensorReader::Found> TensorReader::look_up(std::int64_t step,
                                                       const Scope& scope) const {
  const Mode mode = mode_of(scope);
  std::vector<Found> found;
  for (auto* worker : workers_of(scope)) {
    const auto at = worker->steps().find(mode, step);
    if (!at) continue;
    if (const auto location = run_->use(*worker).find(*worker->tensor(info_.name), *at)) {
      found.push_back({worker, *location});
      if (!is_all(scope)) break;
    }
  }
  return found;
}

// Returns one value. With the worker "all", it returns one for each distinct shard of the tensor.
std::vector<TensorReader::Found> TensorReader::find(std::int64_t step, const Scope& scope) const {
  run_->refresh_if_restarted();
  auto found = look_up(step, scope);
  if (found.empty() ||
      (is_all(scope) && std::ssize(found) < found[0].worker->writers_at(found[0].location))) {
    run_->refresh();
    found = look_up(step, scope);
  }
  if (found.empty()) {
    fail(Error::Kind::not_found, quote(info_.name), " was not saved at ", name_of(mode_of(scope)),
         " step ", step, scope.worker && !is_all(scope) ? " by " + *scope.worker : "", ".",
         nearest_steps(steps(scope), step));
  }
  if (is_all(scope)) warn_of_missing_workers(found);
  if (found.size() > 1) drop_replicas(found);
  return found;
}

void TensorReader::warn_of_missing_workers(const std::vector<Found>& found) const {
  const Step& step = found.front().location.end.step;
  const std::int64_t writers = found.front().worker->writers_at(found.front().location);
  if (std::ssize(found) >= writers) return;
  constexpr std::size_t most_names = 1000;  // A damaged header may give any number of writers.
  std::vector<std::string> missing;
  for (std::int64_t rank = 0; rank < writers && missing.size() < most_names; ++rank) {
    const auto log = run_->workers_.find(rank);
    // A rank without the tensor is no omission: it may be another stage of a pipeline.
    const auto* tensor = log != run_->workers_.end() ? log->second.tensor(info_.name) : nullptr;
    const bool is_behind = tensor != nullptr && tensor->in_mode[index_of(step.mode)] &&
                           !log->second.steps().find(step.mode, step.number);
    if (log == run_->workers_.end() || log->second.names().empty() || is_behind) {
      missing.push_back(worker_name(rank));
    }
  }
  if (missing.empty()) return;
  run_->warnings().once(
      "missing " + quote_some(missing),
      concat("worker='all' leaves out ", quote_some(missing), " at ", name_of(step.mode), " step ",
             step.number,
             ": their files are missing, or end before that step. The result covers "
             "only the other workers."));
}

void TensorReader::drop_replicas(std::vector<Found>& found) const {
  std::map<std::int64_t, EqualTensors> parts;
  std::set<std::vector<std::int64_t>> shapes;
  bool replicas_differ = false;
  bool has_guessed = false;
  std::erase_if(found, [&](const Found& one) {
    const auto& placement = one.worker->placement_of(one.location);
    if (!placement) return false;
    const auto stored = read(one, Detail::numbers);
    const bool only_raw = stored->raw && !stored->request;
    const Summary summary =
        only_raw ? computed_answer(*read(one, Detail::raw), {}).summary : stored->result.summary;
    const auto [part, is_new_part] = parts.try_emplace(placement->part);
    const bool differs = part->second.add(stored->shape, summary);
    const bool has_new_shape = shapes.insert(stored->shape).second;
    // Each rank updates its own copy of a buffer, such as BatchNorm's statistics.
    if (placement->parts > 0 || (info_.kind == TensorKind::buffer && !has_new_shape)) {
      replicas_differ |= differs && !is_new_part;
      return !is_new_part;
    }
    has_guessed |= differs && !has_new_shape && is_of_model(info_.kind);
    return !differs;
  });
  if (replicas_differ) {
    run_->warnings().once("replicas", concat("the ranks' copies of ", quote(info_.name),
                                             " differ, so worker='all' gives that of the lowest "
                                             "rank. Name a worker to read its own copy."));
  }
  if (has_guessed) {
    run_->warnings().once(
        "shards", concat(quote(info_.name),
                         " differs between ranks, and the run does not say whether they hold "
                         "shards of it or copies that have diverged. worker='all' takes them for "
                         "shards. If they are copies, name one worker."));
  }
}

std::vector<std::string> TensorReader::workers(std::int64_t step, std::optional<Mode> mode) const {
  run_->refresh();
  std::vector<std::string> names;
  for (const auto& found : look_up(step, {mode, "all"})) names.push_back(found.worker->name());
  return names;
}

std::unique_ptr<StoredValue> TensorReader::read(const Found& found, Detail detail) const {
  auto stored = run_->use(*found.worker).read(found.location, detail);
  if (!stored) {
    throw DamagedValueError(describe_damage(info_.name, *found.worker, found.location) +
                            " Other steps can be read.");
  }
  stored->placement = found.worker->placement_of(found.location);
  return stored;
}

std::unique_ptr<StoredValue> TensorReader::describe(std::int64_t step, const Scope& scope) const {
  const Found first = find(step, scope).front();
  auto stored = read(first, Detail::numbers);
  const auto& placement = first.worker->placement_of(first.location);
  if (is_all(scope) && placement && placement->parts > 1) stored->shape = placement->whole_shape;
  return stored;
}

std::vector<std::int64_t> TensorReader::shape(std::int64_t step, const Scope& scope) const {
  return describe(step, scope)->saved_shape(info_.name, step);
}

std::unique_ptr<StoredValue> TensorReader::value(std::int64_t step, const Scope& scope) const {
  refuse_all(scope);
  auto stored = read(find(step, scope).front(), Detail::raw);
  if (!stored->has_value()) {
    fail(Error::Kind::not_found, "the raw value of ", quote(info_.name), " was not saved at step ",
         step, "; the run has ", stored->describe_contents(),
         ". Use reduction_value(), or record with save_raw_tensor.");
  }
  return stored;
}

void TensorReader::for_each_value(
    const Scope& scope, const std::function<void(std::int64_t, const StoredValue&)>& visit) const {
  refuse_all(scope);
  run_->refresh();
  const Mode mode = mode_of(scope);
  const auto holders = workers_of(scope);
  if (holders.empty()) return;
  bool any = false;
  std::optional<std::int64_t> reduced_step;
  WorkerLog& worker = run_->use(*holders.front());
  worker.for_each_step(*worker.tensor(info_.name), mode, [&](const auto& location) {
    auto stored = worker.read(location, Detail::numbers);
    if (stored && stored->lacks_bytes()) stored = worker.read(location, Detail::raw);
    if (!stored) {
      const auto message = describe_damage(info_.name, worker, location) + " It is left out.";
      run_->warnings().once(message, message);
    } else if (stored->has_value()) {
      any = true;
      visit(location.end.step.number_in(mode), *stored);
    } else {
      reduced_step = location.end.step.number_in(mode);
    }
  });
  if (!any && reduced_step) value(*reduced_step, scope);  // Throws, and says what to record.
}

// `stored` is the value at `part`, which may have been read without its raw bytes.
Result TensorReader::reduce_part(const Found& part, const StoredValue& stored, std::int64_t step,
                                 const Scope& scope, const Request& request) const {
  if (auto answer = stored_answer(stored, request)) return std::move(*answer);
  if (stored.lacks_bytes()) return computed_answer(*read(part, Detail::raw), request);
  if (stored.raw) return computed_answer(stored, request);
  if (is_all(scope)) stored.check_mergeable(info_.name);
  fail(Error::Kind::not_found, quote(request.reductions().front().name), " of ", quote(info_.name),
       " was not saved at step ", step, "; the run has ", stored.describe_contents(),
       ". Add it to the ReductionConfig, or record with save_raw_tensor.");
}

Result TensorReader::reduce(const std::vector<Found>& parts, std::int64_t step, const Scope& scope,
                            const Request& request) const {
  std::vector<ShardResult> results;
  results.reserve(parts.size());
  for (const auto& part : parts) {
    const auto stored = read(part, request.needs_vectors() ? Detail::vectors : Detail::numbers);
    results.push_back(
        {reduce_part(part, *stored, step, scope, request), stored->shape, stored->placement});
  }
  return merged_answer(std::move(results), request);
}

Number TensorReader::reduction_value(std::int64_t step, const std::string& name,
                                     const Scope& scope) const {
  const Request request(std::array{name});
  if (const Reduction& wanted = request.reductions().front(); wanted.is_vector()) {
    fail(Error::Kind::argument, quote(name), " is not a single number. Use ",
         wanted.op == Reduction::Op::sketch ? "tensortap.compare" : wanted.kind->name, "().");
  }
  const auto parts = find(step, scope);
  if (parts.size() > 1) return numbers_of(reduce(parts, step, scope, request), request)[0].second;
  const auto stored = read(parts.front(), Detail::numbers);
  if (const auto saved = stored->saved_number(request)) return *saved;
  return numbers_of(reduce_part(parts.front(), *stored, step, scope, request), request)[0].second;
}

NamedNumbers TensorReader::reduction_values(std::int64_t step, const Scope& scope) const {
  const auto parts = find(step, scope);
  const auto first = read(parts.front(), Detail::numbers);
  auto saved = first->saved_numbers();
  const bool has_reductions = first->request || !saved.empty();
  if (has_reductions ? parts.size() == 1 : !first->raw) return saved;

  std::vector<std::string> names;
  for (const auto& reduction : (first->request ? *first->request : plain_request()).reductions()) {
    if (reduction.can_merge() && !reduction.is_vector()) names.push_back(reduction.name);
  }
  if (names.empty()) return {};
  const Request mergeable(names);
  return numbers_of(reduce(parts, step, scope, mergeable), mergeable);
}

Histogram TensorReader::histogram(std::int64_t step, const Scope& scope, bool absolute) const {
  const Request request(std::array<std::string, 1>{absolute ? "abs_histogram" : "histogram"});
  Result result = reduce(find(step, scope), step, scope, request);
  return std::move(absolute ? result.abs_histogram : result.histogram);
}

std::vector<std::int64_t> TensorReader::exponents(std::int64_t step, const Scope& scope) const {
  const Request request(std::array<std::string, 1>{"exponents"});
  auto counts = reduce(find(step, scope), step, scope, request).exponents;
  counts.resize(exponent_bins);
  return counts;
}

std::vector<double> TensorReader::channel_rms(std::int64_t step, const Scope& scope) const {
  const Request request(std::array<std::string, 1>{"channel_rms"});
  auto rms = reduce(find(step, scope), step, scope, request).channel_rms;
  if (rms.empty() && channels_of(shape(step, scope)) > max_channels) {
    fail(Error::Kind::not_found, quote(info_.name), " has no channel_rms, since it has over ",
         max_channels, " channels. Reshape it, and save it with observe.");
  }
  return rms;
}

std::vector<double> TensorReader::sketch(std::int64_t step, const Scope& scope) const {
  const Request request(std::array<std::string, 1>{"sketch"});
  const auto parts = find(step, scope);
  std::vector<double> total(sketch_size);
  for (const Found& part : parts) {
    const auto stored = read(part, Detail::vectors);
    const std::int64_t wanted = stored->placement ? stored->placement->parts : 1;
    // The raw value of a shard does not say where that lies in the whole.
    const bool is_known = stored_answer(*stored, request) || (stored->has_value() && wanted <= 1);
    if (!is_known || std::max<std::int64_t>(wanted, 1) != std::ssize(parts)) return {};
    const auto own = reduce_part(part, *stored, step, scope, request).sketch;
    if (own.empty()) return {};
    std::ranges::transform(total, own, total.begin(), std::plus<>());
  }
  return total;
}

std::vector<std::unique_ptr<StoredValue>> TensorReader::shards(std::int64_t step, Mode mode,
                                                               Detail detail) const {
  auto found = look_up(step, {mode, "all"});
  if (!found.empty()) warn_of_missing_workers(found);
  if (found.size() > 1) drop_replicas(found);
  std::vector<std::unique_ptr<StoredValue>> values;
  values.reserve(found.size());
  for (const auto& one : found) values.push_back(read(one, detail));
  return values;
}

}  // namespace tensortap::detail
