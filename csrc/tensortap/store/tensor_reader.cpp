#include "tensortap/store/tensor_reader.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"
#include "tensortap/store/replicas.h"

namespace tensortap::detail {
namespace {

constexpr auto not_found = Error::Kind::not_found;

bool is_all(const Scope& scope) { return scope.worker == "all"; }

void refuse_all(const Scope& scope) {
  if (is_all(scope)) {
    fail(Error::Kind::argument, "raw values are not merged across workers. Name one worker.");
  }
}

std::string what_is_stored(const Stored& stored) {
  std::string names;
  for (const auto& name : stored_reductions(stored)) names += (names.empty() ? "" : ", ") + name;
  if (!names.empty()) return names;
  return stored.strings ? "only text" : "only its shape";
}

std::string nearest_steps(const std::vector<std::int64_t>& steps, std::int64_t step) {
  if (steps.empty()) return " It has no step in that mode.";
  const auto after = std::ranges::lower_bound(steps, step);
  if (after == steps.end()) return concat(" Its last step is ", steps.back(), ".");
  if (after == steps.begin()) return concat(" Its first step is ", steps.front(), ".");
  return concat(" Its nearest steps are ", *std::prev(after), " and ", *after, ".");
}

}  // namespace

std::vector<std::string> stored_reductions(const Stored& stored) {
  std::vector<std::string> names;
  if (stored.request) {
    for (const auto& reduction : stored.request->reductions()) names.push_back(reduction.name);
  }
  for (const auto& [name, number] : stored.loose) names.push_back(name);
  return names;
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

// Those of the scope that have the tensor; all such if the scope names none.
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
  fail(not_found, "the run has no worker ", quote(*scope.worker), ". It has ", quote_some(names),
       ".");
}

std::vector<std::int64_t> TensorReader::steps(const Scope& scope) const {
  run_->refresh();
  const Mode mode = mode_of(scope);
  std::vector<std::int64_t> numbers;
  for (auto* worker : workers_of(scope)) {
    run_->use(*worker).for_each_place(*worker->tensor(info_.name), mode, [&](const auto& place) {
      numbers.push_back(place.end.step.number_in(mode));
    });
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
    if (const auto place = run_->use(*worker).find(*worker->tensor(info_.name), *at)) {
      found.push_back({worker, *place});
      if (!is_all(scope)) break;
    }
  }
  return found;
}

// One value, or with "all" one for each distinct part of the tensor.
std::vector<TensorReader::Found> TensorReader::find(std::int64_t step, const Scope& scope) const {
  auto found = is_all(scope) ? std::vector<Found>{} : look_up(step, scope);
  if (found.empty()) {
    run_->refresh();
    found = look_up(step, scope);
  }
  if (found.empty()) {
    fail(not_found, quote(info_.name), " was not saved at ", name_of(mode_of(scope)), " step ",
         step, scope.worker && !is_all(scope) ? " by " + *scope.worker : "", ".",
         nearest_steps(steps(scope), step));
  }
  if (found.size() == 1) return found;
  std::set<std::int64_t> parts;
  SeenContents contents;
  std::erase_if(found, [&](const Found& one) {
    const auto& placement = one.worker->placement_of(one.place);
    if (!placement) return false;
    if (placement->parts > 0) return !parts.insert(placement->part).second;
    const auto stored = read(one, false);
    const bool only_raw = stored.raw && !stored.request;
    return !contents.add(stored.shape, only_raw ? computed_answer(read(one, true), {}).summary
                                                : stored.result.summary);
  });
  return found;
}

std::vector<std::string> TensorReader::workers(std::int64_t step, std::optional<Mode> mode) const {
  run_->refresh();
  std::vector<std::string> names;
  for (const auto& found : look_up(step, {mode, "all"})) names.push_back(found.worker->name());
  return names;
}

std::string TensorReader::describe_damage(const Found& found) const {
  const Step& step = found.place.end.step;
  return concat("the record of ", quote(info_.name), " at ", name_of(step.mode), " step ",
                step.number, ", in ", found.worker->file_of(found.place), ", is damaged.");
}

Stored TensorReader::read(const Found& found, bool with_raw) const {
  auto measurement = run_->use(*found.worker).read(found.place, with_raw);
  if (!measurement) fail(Error::Kind::storage, describe_damage(found), " Other steps can be read.");
  return std::move(*measurement);
}

Stored TensorReader::describe(std::int64_t step, const Scope& scope) const {
  const Found first = find(step, scope).front();
  Stored measurement = read(first, false);
  const auto& placement = first.worker->placement_of(first.place);
  if (is_all(scope) && placement && placement->parts > 1)
    measurement.shape = placement->whole_shape;
  return measurement;
}

std::vector<std::int64_t> TensorReader::shape(std::int64_t step, const Scope& scope) const {
  Stored stored = describe(step, scope);
  if (!stored.has_shape) {
    fail(not_found, "smdebug did not save the shape of ", quote(info_.name), " at step ", step,
         "; the run has ", what_is_stored(stored), ".");
  }
  return std::move(stored.shape);
}

Stored TensorReader::value(std::int64_t step, const Scope& scope) const {
  refuse_all(scope);
  Stored measurement = read(find(step, scope).front(), true);
  if (!measurement.has_value()) {
    fail(not_found, "the raw value of ", quote(info_.name), " was not saved at step ", step,
         "; the run has ", what_is_stored(measurement),
         ". Use reduction_value(), or record with save_raw_tensor.");
  }
  return measurement;
}

void TensorReader::for_each(WorkerLog& worker, Mode mode, bool with_raw,
                            const std::function<void(const StepEnd&, Stored&&)>& visit) const {
  run_->use(worker).for_each_step(*worker.tensor(info_.name), mode, [&](const auto& place) {
    auto measurement = worker.read(place, with_raw);
    // A value that is only raw has its reductions computed.
    if (measurement && measurement->lacks_bytes() &&
        (!measurement->request || is_single(*measurement))) {
      measurement = worker.read(place, true);
    }
    if (measurement) {
      StepEnd end = place.end;
      end.wall_time = measurement->wall_time.value_or(end.wall_time);
      visit(end, std::move(*measurement));
    } else {
      const auto message = describe_damage({&worker, place}) + " It is left out.";
      run_->warnings().once(message, message);
    }
  });
}

void TensorReader::for_each_value(const Scope& scope,
                                  const std::function<void(std::int64_t, Stored&&)>& visit) const {
  refuse_all(scope);
  run_->refresh();
  const Mode mode = mode_of(scope);
  const auto holders = workers_of(scope);
  if (holders.empty()) return;
  bool any = false;
  std::optional<std::int64_t> reduced_step;
  for_each(*holders.front(), mode, true, [&](const StepEnd& end, Stored&& measurement) {
    if (measurement.has_value()) {
      any = true;
      visit(end.step.number_in(mode), std::move(measurement));
    } else {
      reduced_step = end.step.number_in(mode);
    }
  });
  if (!any && reduced_step) value(*reduced_step, scope);  // Throws, and says what to record.
}

Result TensorReader::reduce(std::int64_t step, const Scope& scope, const Request& request) const {
  std::vector<Result> parts;
  for (const auto& found : find(step, scope)) {
    const Stored measurement = read(found, false);
    if (auto stored = stored_answer(measurement, request)) {
      parts.push_back(std::move(*stored));
    } else if (measurement.raw) {
      parts.push_back(
          computed_answer(measurement.lacks_bytes() ? read(found, true) : measurement, request));
    } else if (is_all(scope) && !measurement.loose.empty()) {
      fail(Error::Kind::argument, "the reductions that smdebug saved of ", quote(info_.name),
           " cannot be merged across workers. Ask for them of one worker at a time.");
    } else {
      fail(not_found, quote(request.reductions().front().name), " of ", quote(info_.name),
           " was not saved at step ", step, "; the run has ", what_is_stored(measurement),
           ". Add it to the ReductionConfig, or record with save_raw_tensor.");
    }
  }
  return merged_answer(parts, request);
}

std::optional<Number> TensorReader::loose_number(std::int64_t step, const Scope& scope,
                                                 const Reduction& wanted) const {
  if (!run_->smdebug_) return std::nullopt;
  const auto found = find(step, scope);
  if (found.size() > 1) return std::nullopt;
  for (const auto& [name, number] : read(found.front(), false).loose) {
    if (Reduction::parse(name) == wanted) return number;
  }
  return std::nullopt;
}

Number TensorReader::reduction_value(std::int64_t step, const std::string& name,
                                     const Scope& scope) const {
  const Request request(std::array{name});
  if (request.reductions().front().op == Reduction::Op::histogram) {
    fail(Error::Kind::argument, quote(name), " is no single number. Use histogram().");
  }
  if (const auto loose = loose_number(step, scope, request.reductions().front())) return *loose;
  return numbers_of(reduce(step, scope, request), request).front().second;
}

NamedNumbers TensorReader::reduction_values(std::int64_t step, const Scope& scope) const {
  const auto found = find(step, scope);
  const Stored first = read(found.front(), false);
  if (!first.loose.empty() && found.size() == 1) return first.loose;
  if (!first.request && !first.raw && first.loose.empty()) return {};
  if (first.request && found.size() == 1) return numbers_of(first.result, *first.request);

  std::vector<std::string> names;
  for (const auto& reduction : (first.request ? *first.request : plain_request()).reductions()) {
    if (!reduction.is_extra() || reduction.op == Reduction::Op::prod)
      names.push_back(reduction.name);
  }
  const Request mergeable(names);
  return names.empty() ? NamedNumbers{} : numbers_of(reduce(step, scope, mergeable), mergeable);
}

Histogram TensorReader::histogram(std::int64_t step, const Scope& scope, bool absolute) const {
  const Request request(std::array<std::string, 1>{absolute ? "abs_histogram" : "histogram"});
  Result result = reduce(step, scope, request);
  return std::move(absolute ? result.abs_histogram : result.histogram);
}

void TensorReader::for_each_row(const Scope& scope,
                                const std::function<void(const Row&)>& visit) const {
  run_->refresh();
  const Mode mode = mode_of(scope);
  for (auto* worker : workers_of(scope)) {
    for_each(*worker, mode, false, [&](const StepEnd& end, Stored&& measurement) {
      Row row{worker->name(), end, measurement};
      if (measurement.request) {
        row.numbers = numbers_of(measurement.result, *measurement.request);
      } else if (measurement.raw) {
        row.numbers = numbers_of(computed_answer(measurement, plain_request()), plain_request());
      }
      for (const auto& loose : measurement.loose) {
        std::erase_if(row.numbers, [&](const auto& number) { return number.first == loose.first; });
        row.numbers.push_back(loose);
      }
      if (is_single(measurement)) row.value = single_value(measurement);
      visit(row);
    });
  }
}

}  // namespace tensortap::detail
