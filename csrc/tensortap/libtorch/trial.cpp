#include "tensortap/libtorch/trial.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/warn.h"
#include "tensortap/store/table_reader.h"
#include "tensortap/store/tensor_reader.h"
#include "tensortap/torch/reducer.h"

namespace tensortap {
namespace {

using detail::RunReader;
using detail::TensorReader;
using MaybeMode = std::optional<Mode>;
using MaybeWorker = std::optional<std::string>;

template <typename Action>
auto read(RunReader& run, const Action& action) {
  return detail::with_warnings(run.warnings(), [&] {
    const auto lock = run.lock();
    return action();
  });
}

at::Tensor to_tensor(const detail::StoredValue& stored) {
  if (!stored.raw) {
    throw Error(Error::Kind::argument,
                "the value is text, which no at::Tensor holds. Read it in Python.");
  }
  at::Tensor tensor = at::empty(stored.shape, at::dtype(detail::scalar_type_of(stored.dtype)));
  TORCH_INTERNAL_ASSERT(tensor.nbytes() == stored.raw->size);
  if (tensor.nbytes() > 0) std::memcpy(tensor.data_ptr(), stored.raw->data.get(), tensor.nbytes());
  return tensor;
}

double to_double(const detail::Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

}  // namespace

TrialTensor::TrialTensor(std::shared_ptr<const TensorReader> reader) : reader_(std::move(reader)) {}

std::string TrialTensor::name() const { return reader_->info().name; }
std::string TrialTensor::layer() const { return reader_->info().layer; }
std::string TrialTensor::layer_class() const { return reader_->info().layer_class; }
std::optional<std::int64_t> TrialTensor::call() const { return reader_->info().call; }
std::string TrialTensor::kind() const { return std::string(name_of(reader_->info().kind)); }

std::vector<std::int64_t> TrialTensor::steps(MaybeMode mode) const {
  return read(reader_->run(), [&] { return reader_->steps({mode, {}}); });
}

std::vector<std::string> TrialTensor::workers(std::int64_t step, MaybeMode mode) const {
  return read(reader_->run(), [&] { return reader_->workers(step, mode); });
}

at::Tensor TrialTensor::value(std::int64_t step, MaybeMode mode, const MaybeWorker& worker) const {
  return read(reader_->run(), [&] { return to_tensor(*reader_->value(step, {mode, worker})); });
}

std::map<std::int64_t, at::Tensor> TrialTensor::values(MaybeMode mode,
                                                       const MaybeWorker& worker) const {
  std::map<std::int64_t, at::Tensor> values;
  const auto keep = [&](std::int64_t step, const detail::StoredValue& stored) {
    values[step] = to_tensor(stored);
  };
  read(reader_->run(), [&] { reader_->for_each_value({mode, worker}, keep); });
  return values;
}

std::vector<std::int64_t> TrialTensor::shape(std::int64_t step, MaybeMode mode,
                                             const MaybeWorker& worker) const {
  return read(reader_->run(), [&] { return reader_->shape(step, {mode, worker}); });
}

std::string TrialTensor::dtype(std::int64_t step, MaybeMode mode, const MaybeWorker& worker) const {
  return std::string(read(reader_->run(),
                          [&] { return name_of(reader_->describe(step, {mode, worker})->dtype); }));
}

double TrialTensor::reduction_value(std::int64_t step, const std::string& name, MaybeMode mode,
                                    const MaybeWorker& worker) const {
  return to_double(
      read(reader_->run(), [&] { return reader_->reduction_value(step, name, {mode, worker}); }));
}

std::map<std::string, double> TrialTensor::reduction_values(std::int64_t step, MaybeMode mode,
                                                            const MaybeWorker& worker) const {
  const auto numbers =
      read(reader_->run(), [&] { return reader_->reduction_values(step, {mode, worker}); });
  std::map<std::string, double> values;
  for (const auto& [name, number] : numbers) values[name] = to_double(number);
  return values;
}

TrialTensor::Histogram TrialTensor::histogram(std::int64_t step, MaybeMode mode,
                                              const MaybeWorker& worker, bool absolute) const {
  auto found =
      read(reader_->run(), [&] { return reader_->histogram(step, {mode, worker}, absolute); });
  return {std::move(found.edges), std::move(found.counts)};
}

std::vector<std::int64_t> TrialTensor::exponents(std::int64_t step, MaybeMode mode,
                                                 const MaybeWorker& worker) const {
  return read(reader_->run(), [&] { return reader_->exponents(step, {mode, worker}); });
}

std::vector<double> TrialTensor::channel_rms(std::int64_t step, MaybeMode mode,
                                             const MaybeWorker& worker) const {
  return read(reader_->run(), [&] { return reader_->channel_rms(step, {mode, worker}); });
}

Trial::Trial(const std::filesystem::path& path) : reader_(std::make_shared<RunReader>(path)) {
  detail::pass_on(reader_->warnings());
}

std::vector<std::string> Trial::tensor_names(const TensorFilter& filter) const {
  return read(*reader_, [&] {
    return reader_->tensor_names({filter.step, filter.mode, filter.regex, filter.collection});
  });
}

bool Trial::has_tensor(const std::string& name) const {
  return read(*reader_, [&] { return reader_->has_tensor(name); });
}

TrialTensor Trial::tensor(const std::string& name) const {
  return TrialTensor(read(*reader_, [&] { return std::make_shared<TensorReader>(reader_, name); }));
}

at::Tensor Table::operator[](const std::string& reduction) const {
  const auto found = std::ranges::find(reductions_, reduction);
  if (found != reductions_.end()) return numbers_[found - reductions_.begin()];
  detail::fail(Error::Kind::not_found, "the table has no reduction ", detail::quote(reduction),
               ". It has ", detail::quote_some(reductions_, 20), ".");
}

Table Trial::table(const TableFilter& filter) const {
  return read(*reader_, [&] {
    Table table;
    reader_->refresh();
    const Mode mode = reader_->mode_or_default(filter.mode);
    table.names_ = reader_->tensor_names({{}, mode, filter.regex, filter.collection});
    const detail::TableReader source(reader_, {table.names_, mode, filter.worker});
    table.steps_ = source.steps().numbers;
    if (auto wanted = filter.steps) {
      std::ranges::sort(*wanted);
      std::erase_if(table.steps_,
                    [&](auto step) { return !std::ranges::binary_search(*wanted, step); });
    }
    table.reductions_ = filter.reductions ? *filter.reductions : source.saved_columns(table.steps_);

    const std::vector<detail::TableColumn> columns(table.reductions_.begin(),
                                                   table.reductions_.end());
    table.numbers_ =
        at::empty({std::ssize(columns), std::ssize(table.names_), std::ssize(table.steps_)},
                  at::dtype(at::kDouble));
    const std::size_t size = table.names_.size() * table.steps_.size();
    std::vector<double*> arrays(columns.size());
    for (std::size_t i = 0; i < arrays.size(); ++i)
      arrays[i] = table.numbers_.data_ptr<double>() + i * size;
    std::vector<std::uint8_t> saved(columns.size() * table.names_.size());
    detail::TableCells cells(columns, arrays, size, saved, true);
    source.read(table.steps_, cells);
    return table;
  });
}

std::vector<std::int64_t> Trial::steps(MaybeMode mode) const {
  return read(*reader_, [&] { return reader_->steps(mode); });
}

std::vector<Mode> Trial::modes() const {
  return read(*reader_, [&] { return reader_->modes(); });
}

Mode Trial::mode(std::int64_t global_step) const {
  return read(*reader_, [&] { return reader_->step(Mode::GLOBAL, global_step).mode; });
}

std::int64_t Trial::mode_step(std::int64_t global_step) const {
  return read(*reader_, [&] { return reader_->step(Mode::GLOBAL, global_step).number; });
}

std::int64_t Trial::global_step(Mode mode, std::int64_t mode_step) const {
  return read(*reader_, [&] { return reader_->step(mode, mode_step).global; });
}

std::vector<std::string> Trial::workers() const {
  return read(*reader_, [&] { return reader_->workers(); });
}

std::map<std::string, std::vector<std::string>> Trial::collections() const {
  return read(*reader_, [&] { return reader_->collections(); });
}

std::vector<std::string> Trial::collection(const std::string& name) const {
  return tensor_names({.collection = name});
}

void Trial::wait_for_steps(const std::vector<std::int64_t>& steps, MaybeMode mode,
                           std::optional<double> timeout_seconds) const {
  detail::with_warnings(reader_->warnings(),
                        [&] { reader_->wait_for_steps(steps, mode, timeout_seconds); });
}

std::vector<Finding> Trial::incidents() const {
  return read(*reader_, [&] { return reader_->incidents(); });
}

std::optional<Finding> Trial::first_nonfinite() const {
  return read(*reader_, [&] { return reader_->first_nonfinite(); });
}

}  // namespace tensortap
