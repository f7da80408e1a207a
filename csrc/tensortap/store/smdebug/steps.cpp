#include "tensortap/store/smdebug/steps.h"

#include <algorithm>
#include <array>
#include <limits>
#include <ranges>
#include <utility>

#include "smdebug.pb.h"
#include "tensortap/base/text.h"
#include "tensortap/store/crc32c.h"
#include "tensortap/store/frame.h"
#include "tensortap/store/layout.h"

namespace tensortap::detail::smdebug {
namespace {

// This is protobuf's own limit, so smdebug cannot have written a larger record.
constexpr std::uint64_t max_record_bytes = std::numeric_limits<std::int32_t>::max();
constexpr std::size_t record_header_bytes = 12;
constexpr std::size_t footer_bytes = 4;
// smdebug writes the checksum of this text in place of the message's, so damage to a tensor's
// elements cannot be detected.
constexpr std::string_view placeholder_text = "0x12345678";

constexpr std::array<std::pair<int, DType>, 15> dtypes{{
    {1, DType::float32},
    {2, DType::float64},
    {3, DType::int32},
    {4, DType::uint8},
    {5, DType::int16},
    {6, DType::int8},
    {8, DType::complex64},
    {9, DType::int64},
    {10, DType::boolean},
    {14, DType::bfloat16},
    {17, DType::uint16},
    {18, DType::complex128},
    {19, DType::float16},
    {22, DType::uint32},
    {23, DType::uint64},
}};

// One record of an event file, which holds either a tensor or one reduction of it.
struct Event {
  std::string tag;
  std::int64_t global_step = 0;
  ImportedValue value;
};

bool decode(smdebug_proto::Tensor& in, ImportedValue& out) {
  for (const auto& dimension : in.shape().dimensions()) out.shape.push_back(dimension.size());
  const auto elements = checked_size(out.shape);
  if (!elements) return false;
  if (in.dtype() == 0) {
    const auto& strings = out.strings.emplace(in.strings().begin(), in.strings().end());
    return out.shape.size() == 1 && strings.size() == *elements &&
           std::ranges::all_of(strings, is_utf8);
  }
  const auto* known = std::ranges::find(dtypes, in.dtype(), &std::pair<int, DType>::first);
  if (known == dtypes.end()) return false;
  out.dtype = known->second;
  const auto bytes = std::make_shared<std::string>(std::move(*in.mutable_content()));
  out.raw = Bytes{{bytes, reinterpret_cast<const std::byte*>(bytes->data())}, bytes->size()};
  return bytes->size() == *elements * size_of(out.dtype);
}

// Returns the length of the record that begins with `header`, or nothing if that is damaged.
std::optional<std::uint64_t> record_length(std::string_view header) {
  if (header.size() < record_header_bytes) return std::nullopt;
  const auto length = get_uint(header, 0, 8);
  const bool is_valid = get_uint(header, 8, 4) == masked_crc(header.substr(0, 8));
  if (!is_valid || length > max_record_bytes) return std::nullopt;
  return record_header_bytes + length + footer_bytes;
}

std::optional<Event> parse_event(std::string_view record) {
  if (record_length(record) != record.size()) return std::nullopt;
  const std::size_t end = record.size() - footer_bytes;
  const auto message = record.substr(record_header_bytes, end - record_header_bytes);
  const auto footer = get_uint(record, end, 4);
  if (footer != masked_crc(placeholder_text) && footer != masked_crc(message)) return std::nullopt;

  smdebug_proto::Event in;
  if (!in.ParseFromArray(message.data(), static_cast<int>(message.size())) ||
      in.summary().value_size() != 1) {
    return std::nullopt;
  }
  auto& value = *in.mutable_summary()->mutable_value(0);
  Event event{value.tag(), in.step(), ImportedValue()};
  event.value.end.wall_time = in.wall_time();
  if (!decode(*value.mutable_tensor(), event.value)) return std::nullopt;
  return event;
}

// Checks the length against the record's header and the file's size before it allocates memory.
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

std::vector<std::string> ImportedValue::reduction_names() const {
  const auto names = reductions | std::views::keys;
  return {names.begin(), names.end()};
}

std::optional<Number> ImportedValue::saved_number(const Request& wanted) const {
  for (const auto& [name, number] : reductions) {
    if (Reduction::parse(name) == wanted.reductions().front()) return number;
  }
  return std::nullopt;
}

NamedNumbers ImportedValue::row_numbers() const {
  NamedNumbers numbers = StoredValue::row_numbers();
  for (const auto& saved : reductions) {
    std::erase_if(numbers, [&](const auto& number) { return number.first == saved.first; });
    numbers.push_back(saved);
  }
  return numbers;
}

std::string ImportedValue::describe_contents() const {
  return strings && reductions.empty() ? "only text" : StoredValue::describe_contents();
}

std::vector<std::int64_t> ImportedValue::saved_shape(const std::string& tensor,
                                                     std::int64_t step) const {
  if (has_shape) return shape;
  fail(Error::Kind::not_found, "smdebug did not save the shape of ", quote(tensor), " at step ",
       step, "; the run has ", describe_contents(), ".");
}

void ImportedValue::check_mergeable(const std::string& tensor) const {
  if (reductions.empty()) return;
  fail(Error::Kind::argument, "the reductions that smdebug saved of ", quote(tensor),
       " cannot be merged across workers. Ask for them of one worker at a time.");
}

Steps::Steps(std::filesystem::path folder, std::shared_ptr<FileSystem> system, std::string worker)
    : folder_(std::move(folder)), system_(std::move(system)), worker_(std::move(worker)) {}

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
  // If a name is listed twice, the last entry counts.
  std::unordered_map<std::string_view, const StepIndex::Record*> last;
  for (const auto& record : step.records) last[record.name] = &record;
  for (const auto& record : step.records) {
    if (last[record.name] != &record) continue;
    Tag tag(record.name);
    if (!tag.reduction.empty() && std::ranges::count(reduction_names_, tag.reduction) == 0) {
      reduction_names_.push_back(tag.reduction);
    }
    value_of(tag.tensor).records.push_back({std::move(tag.reduction), record.extent});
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

std::unique_ptr<StoredValue> Steps::read(std::uint32_t tensor, std::uint32_t block,
                                         Detail /*detail*/) {
  const auto offset = offset_of(tensor, block);
  if (!offset) return nullptr;
  const Value& value = values_[*offset];
  const StepEnd& end = index_.blocks[block].end;
  auto stored = std::make_unique<ImportedValue>(end);
  stored->has_shape = value.shape.has_value();
  if (value.shape) stored->shape = *value.shape;
  try {
    if (!value.records.empty() && !read_records(value, end.step, *stored)) return nullptr;
  } catch (const Error&) {
    return nullptr;  // The event file is missing. The other steps can still be read.
  }
  return stored;
}

bool Steps::read_records(const Value& value, const Step& step, ImportedValue& into) const {
  const auto file = system_->open(folder_ / file_name(step));
  Tag tag("");
  tag.tensor = index_.tensors->at(value.tensor).info->name;
  NamedNumbers reductions;
  for (const auto& [reduction, extent] : value.records) {
    tag.reduction = reduction;
    auto event = read_event(*file, extent);
    if (!event || event->tag != tag.text() || event->global_step != step.global) return false;
    event->value.end.step = step;
    if (reduction.empty()) {
      into = std::move(event->value);
      continue;
    }
    if (!is_single(event->value)) return false;
    const double number = single_value(event->value);
    if (Reduction::parse(reduction).is_count() && number >= 0 && number <= 0x1p53) {
      reductions.emplace_back(reduction, static_cast<std::int64_t>(number));
    } else {
      reductions.emplace_back(reduction, number);
      // smdebug reduces in the tensor's own type.
      if (!into.has_value()) into.dtype = event->value.dtype;
    }
    into.end = event->value.end;
  }
  into.reductions = std::move(reductions);
  return true;
}

std::vector<std::uint32_t> Steps::tensors_in(std::size_t block) {
  const std::uint64_t first = block == 0 ? 0 : index_.blocks[block - 1].end_offset;
  std::vector<std::uint32_t> ids(index_.blocks[block].end_offset - first);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = values_[first + i].tensor;
  return ids;
}

// The index file gives this path too, but a path that comes from a file is not trusted.
std::string Steps::file_name(const Step& step) const {
  const std::string number = zero_padded(step.global, 12);
  return "events/" + number + "/" + number + "_" + worker_ + ".tfevents";
}

}  // namespace tensortap::detail::smdebug
