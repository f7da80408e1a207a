#include "tensortap/store/codec.h"

#include <algorithm>
#include <functional>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

template <typename Field, typename Items>
void assign(Field* field, const Items& items) {
  field->Clear();
  if (!items.empty()) field->Add(items.begin(), items.end());
}

void encode(const Summary& summary, proto::Summary& out) {
  out.set_finite(summary.finite);
  out.set_nans(summary.nans);
  out.set_infs(summary.infs);
  out.set_zeros(summary.zeros);
  out.set_min(summary.min);
  out.set_max(summary.max);
  out.set_sum(summary.sum);
  out.set_l1(summary.l1);
  out.set_l2(summary.l2);
  out.set_spread(summary.spread);
}

void encode(const Histogram& histogram, proto::Histogram& out) {
  assign(out.mutable_edges(), histogram.edges);
  assign(out.mutable_counts(), histogram.counts);
}

std::int64_t count(std::uint64_t stored) {
  return static_cast<std::int64_t>(std::min(stored, max_count));
}

std::optional<std::int64_t> call_of(std::int64_t stored) {
  return stored < 0 ? std::nullopt : std::optional(stored);
}

template <typename Field>
std::vector<std::string> strings(const Field& field) {
  return {field.begin(), field.end()};
}

template <typename Field>
std::vector<std::int64_t> counts(const Field& field) {
  std::vector<std::int64_t> out(field.size());
  std::transform(field.begin(), field.end(), out.begin(), count);
  return out;
}

Summary decode(const proto::Summary& in) {
  return {count(in.finite()), count(in.nans()), count(in.infs()), count(in.zeros()), in.min(),
          in.max(),           in.sum(),         in.l1(),          in.l2(),           in.spread()};
}

bool decode(const proto::Histogram& in, Histogram& out) {
  if (in.counts().empty()) return true;
  out = {{in.edges().begin(), in.edges().end()}, counts(in.counts())};
  return out.edges.size() == out.counts.size() + 1 &&
         std::ranges::adjacent_find(out.edges, std::not_fn(std::less{})) == out.edges.end();
}

bool decode(const proto::Value& in, const ReductionList& list, Result& out) {
  if (static_cast<std::size_t>(in.extras_size()) != list.extras.size()) return false;
  out.summary = decode(in.summary());
  if (list.request->needs_abs_summary()) out.abs_summary = decode(in.abs_summary());
  for (const auto& extra : list.request->extras()) {
    const auto at = std::ranges::find(list.extras, extra.name);
    if (at == list.extras.end()) return false;
    out.extras.push_back(in.extras(static_cast<int>(at - list.extras.begin())));
  }
  return decode(in.histogram(), out.histogram) && decode(in.abs_histogram(), out.abs_histogram);
}

// A later release may save reductions that this one does not know. The others must stay readable.
bool is_known_reduction(const std::string& name) {
  try {
    Reduction::parse(name);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void encode(const Step& step, proto::Step& out) {
  out.set_mode(static_cast<proto::Mode>(step.mode));
  out.set_number(step.number);
  out.set_global(step.global);
}

void encode(const Header& header, proto::Header& out) {
  out.set_format_version(format_version);
  out.set_segment_id(header.segment_id);
  out.set_rank(header.rank);
  out.set_world_size(header.world_size);
  out.set_writers(header.writers);
  out.set_attempt(header.attempt);
  out.set_first_global_step(header.first_global_step);
  out.set_start_time(header.start_time);
  out.set_is_resumed(header.resumed_from.has_value());
  out.set_first_train_step(header.resumed_from.value_or(0));
  out.set_overwritten_writers(header.overwritten_writers);
  out.set_producer("tensortap " TENSORTAP_VERSION);
}

void encode(const StepEnd& end, proto::StepEnd& out) {
  encode(end.step, *out.mutable_step());
  out.set_wall_time(end.wall_time);
  out.set_loss_scale(end.loss_scale);
}

void encode(const FindingRecord& record, proto::Finding& out) {
  const Finding& finding = record.finding;
  encode(Step{finding.mode, finding.step, record.global_step}, *out.mutable_step());
  out.set_rule(finding.rule);
  out.set_phase(finding.phase);
  out.set_layer(finding.layer);
  out.set_call(finding.call.value_or(-1));
  out.set_tensor(finding.tensor);
  out.set_message(finding.message);
  out.set_wall_time(record.wall_time);
  out.set_precedence(record.precedence);
}

void encode(std::uint32_t id, const TensorInfo& tensor, proto::Tensor& out) {
  out.set_id(id);
  out.set_name(tensor.name);
  out.set_kind(static_cast<proto::Tensor::Kind>(tensor.kind));
  out.set_layer(tensor.layer);
  out.set_layer_class(tensor.layer_class);
  out.set_call(tensor.call.value_or(-1));
  out.set_key(tensor.key);
  assign(out.mutable_collections(), tensor.collections);
  assign(out.mutable_aliases(), tensor.aliases);
  if (tensor.placement) {
    auto& placement = *out.mutable_placement();
    placement.set_part(tensor.placement->part);
    placement.set_parts(tensor.placement->parts);
    assign(placement.mutable_whole_shape(), tensor.placement->whole_shape);
  }
}

void encode(std::uint32_t id, const ReductionList& list, proto::ReductionList& out) {
  out.set_id(id);
  for (const auto& reduction : list.request->reductions()) out.add_names(reduction.name);
  assign(out.mutable_extras(), list.extras);
}

void encode(const Measurement& measurement, proto::Value& out) {
  const Result& result = measurement.result;
  out.set_dtype(static_cast<std::uint32_t>(measurement.dtype));
  assign(out.mutable_shape(), measurement.shape);
  out.set_raw(measurement.raw.has_value());
  assign(out.mutable_extras(), result.extras);
  measurement.request ? encode(result.summary, *out.mutable_summary()) : out.clear_summary();
  result.abs_summary ? encode(*result.abs_summary, *out.mutable_abs_summary())
                     : out.clear_abs_summary();
  result.histogram.counts.empty() ? out.clear_histogram()
                                  : encode(result.histogram, *out.mutable_histogram());
  result.abs_histogram.counts.empty() ? out.clear_abs_histogram()
                                      : encode(result.abs_histogram, *out.mutable_abs_histogram());
}

bool parse(const Frame& frame, proto::Record& out) {
  return frame.state == Frame::State::whole &&
         out.ParseFromArray(frame.message.data(), static_cast<int>(frame.message.size()));
}

std::optional<Step> decode_step(int mode, std::uint64_t number, std::uint64_t global) {
  if (!proto::Mode_IsValid(mode) || number > max_count || global > max_count) return std::nullopt;
  if (mode == proto::GLOBAL && number != global) return std::nullopt;
  return Step{static_cast<Mode>(mode), count(number), count(global)};
}

std::optional<Step> decode(const proto::Step& step) {
  return decode_step(step.mode(), step.number(), step.global());
}

Header decode(const proto::Header& header, const std::filesystem::path& file) {
  if (header.format_version() > format_version) {
    fail(Error::Kind::storage, quote(file.string()), " has format version ",
         header.format_version(), ", from ", quote(header.producer()),
         ", and this release reads up to version ", format_version, ". Upgrade tensortap.");
  }
  return {header.segment_id(),
          header.rank(),
          header.world_size(),
          header.writers(),
          header.attempt(),
          count(header.first_global_step()),
          header.start_time(),
          header.is_resumed() ? std::optional(count(header.first_train_step())) : std::nullopt,
          header.overwritten_writers()};
}

std::optional<FindingRecord> decode(const proto::Finding& in) {
  const auto step = decode(in.step());
  if (!step) return std::nullopt;
  return FindingRecord{{.rule = in.rule(),
                        .step = step->number,
                        .mode = step->mode,
                        .phase = in.phase(),
                        .layer = in.layer(),
                        .call = call_of(in.call()),
                        .tensor = in.tensor(),
                        .message = in.message()},
                       step->global,
                       in.wall_time(),
                       in.precedence()};
}

SegmentEnd decode(const proto::SegmentEnd& end) {
  return proto::SegmentEnd::Reason_IsValid(end.reason()) ? static_cast<SegmentEnd>(end.reason())
                                                         : SegmentEnd::stopped;
}

void decode(const proto::Definitions& definitions, SegmentIndex& into) {
  for (const auto& in : definitions.tensors()) {
    if (in.name().size() > max_name_bytes || into.tensors.contains(in.id())) continue;
    const bool known_kind = proto::Tensor::Kind_IsValid(in.kind());
    TensorInfo tensor{in.name(),
                      known_kind ? static_cast<TensorKind>(in.kind()) : TensorKind::saved_tensor,
                      in.layer(),
                      in.layer_class(),
                      call_of(in.call()),
                      in.key(),
                      strings(in.collections()),
                      strings(in.aliases())};
    if (in.has_placement()) {
      const auto& placement = in.placement();
      tensor.placement = {count(placement.part()), count(placement.parts()),
                          counts(placement.whole_shape())};
    }
    into.define(in.id(), std::make_shared<const TensorInfo>(std::move(tensor)));
  }
  for (const auto& in : definitions.reduction_lists()) {
    auto names = strings(in.names());
    if (std::max<std::size_t>(names.size(), in.extras_size()) > max_reductions) continue;
    std::erase_if(names, std::not_fn(is_known_reduction));
    into.reduction_lists.try_emplace(
        in.id(), ReductionList{std::make_shared<const Request>(names), strings(in.extras())});
  }
}

std::optional<Measurement> decode(const proto::Value& value, std::uint64_t payload_bytes,
                                  const SegmentIndex& index) {
  Measurement out;
  const bool known_dtype = value.dtype() <= static_cast<std::uint32_t>(last_dtype);
  out.dtype = known_dtype ? static_cast<DType>(value.dtype()) : DType::unknown;
  out.shape = counts(value.shape());
  const auto elements = checked_size(out.shape);
  if (!elements) return std::nullopt;
  if (value.raw()) {
    if (size_of(out.dtype) == 0 || *elements * size_of(out.dtype) != payload_bytes)
      return std::nullopt;
    out.raw = Bytes{nullptr, payload_bytes};
  }
  if (value.reduction_list() != 0) {
    const auto list = index.reduction_lists.find(value.reduction_list());
    if (list == index.reduction_lists.end()) return std::nullopt;
    if (!decode(value, list->second, out.result)) return std::nullopt;
    out.request = list->second.request;
  }
  return out;
}

}  // namespace tensortap::detail
