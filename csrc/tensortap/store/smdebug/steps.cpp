#include "tensortap/store/smdebug/steps.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"
#include "tensortap/store/smdebug/event.h"

namespace tensortap::detail::smdebug {
namespace {

// Nothing is allocated for a length that the file and the record's own header do not bear out.
std::optional<Event> read_event(const InputFile& file, const Extent& extent) {
  std::string record(record_header_bytes, 0);
  record.resize(file.read(extent.start, record));
  if (record_length(record) != extent.length || extent.start + extent.length > file.size()) {
    return std::nullopt;
  }
  record.resize(extent.length);
  record.resize(file.read(extent.start, record));
  return parse_event(record);
}

}  // namespace

Steps::Steps(std::filesystem::path folder, std::string worker)
    : folder_(std::move(folder)), worker_(std::move(worker)) {}

void Steps::add(std::int64_t global_step, StepIndex step, const Collections& collections) {
  const std::size_t first = values_.size();
  std::unordered_map<std::string, std::size_t> places;
  std::vector<const std::string*> names;
  const auto value_of = [&](const std::string& name) -> Value& {
    const auto [place, is_new] = places.try_emplace(name, values_.size());
    if (!is_new) return values_[place->second];
    names.push_back(&place->first);
    return values_.emplace_back();
  };
  // Of a repeated name, the last entry counts.
  std::unordered_map<std::string_view, const StepIndex::Record*> last;
  for (const auto& record : step.records) last[record.name] = &record;
  for (const auto& record : step.records) {
    if (last[record.name] != &record) continue;
    Tag tag(record.name);
    value_of(tag.tensor).pieces.push_back({std::move(tag.reduction), record.extent});
  }
  for (auto& [name, shape] : step.shapes) value_of(name).shape = std::move(shape);

  const Step at{step.mode, step.mode == Mode::GLOBAL ? global_step : step.mode_step, global_step};
  for (std::size_t offset = first; offset < values_.size(); ++offset) {
    const std::string& name = *names[offset - first];
    const auto [id, is_new] = ids_.try_emplace(name, ids_.size());
    if (is_new) {
      auto info = collections.describe(name, places.contains("gradient/" + name));
      index_.define(id->second, std::make_shared<const TensorInfo>(std::move(info)));
    }
    values_[offset].tensor = id->second;
    index_.add_value(id->second, at, offset, offset);
  }
  index_.end_step({at, std::numeric_limits<double>::quiet_NaN()}, values_.size(), values_.size());
}

std::optional<Stored> Steps::read(std::uint64_t offset, std::uint32_t /*tensor*/, const Step& step,
                                  bool /*with_raw*/) {
  const Value& value = values_[offset];
  Stored stored;
  stored.has_shape = value.shape.has_value();
  if (value.shape) stored.shape = *value.shape;
  try {
    if (!value.pieces.empty() && !read_pieces(value, step, stored)) return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // The event file is gone, which costs only this step.
  }
  return stored;
}

bool Steps::read_pieces(const Value& value, const Step& step, Stored& into) const {
  const InputFile file(folder_ / file_name(step));
  Tag tag("");
  tag.tensor = index_.tensors.at(value.tensor).info->name;
  NamedNumbers loose;
  for (const auto& [reduction, extent] : value.pieces) {
    tag.reduction = reduction;
    auto event = read_event(file, extent);
    if (!event || event->tag != tag.text() || event->global_step != step.global) return false;
    if (reduction.empty()) {
      into = std::move(event->value);
      continue;
    }
    if (!is_single(event->value)) return false;
    const double number = single_value(event->value);
    if (Reduction::parse(reduction).is_count() && number >= 0 && number <= 0x1p53) {
      loose.emplace_back(reduction, static_cast<std::int64_t>(number));
    } else {
      loose.emplace_back(reduction, number);
      // smdebug reduces in the tensor's own type.
      if (!into.has_value()) into.dtype = event->value.dtype;
    }
    into.wall_time = event->value.wall_time;
  }
  into.loose = std::move(loose);
  return true;
}

std::vector<std::uint32_t> Steps::tensors_in(std::size_t block) {
  const std::uint64_t first = block == 0 ? 0 : index_.blocks[block - 1].end_offset;
  std::vector<std::uint32_t> ids(index_.blocks[block].end_offset - first);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = values_[first + i].tensor;
  return ids;
}

// The index names this file too, but a path from a file is not to be followed.
std::string Steps::file_name(const Step& step) const {
  constexpr std::size_t width = 12;
  std::string number = std::to_string(step.global);
  number.insert(0, width - std::min(width, number.size()), '0');
  return "events/" + number + "/" + number + "_" + worker_ + ".tfevents";
}

}  // namespace tensortap::detail::smdebug
