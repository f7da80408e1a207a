#include "tensortap/store/codec.h"

#include <algorithm>
#include <functional>

#include "tensortap/base/text.h"
#include "tensortap/stats/arithmetic.h"
#include "tensortap/stats/sketch.h"

namespace tensortap::detail {
namespace {

template <typename Field, typename Items>
void assign(Field* field, const Items& items) {
  field->Clear();
  if (!items.empty()) field->Add(items.begin(), items.end());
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

Summary decode_summary(const proto::Summary& in) {
  return {count(in.finite()), count(in.nans()), count(in.infs()), count(in.zeros()), in.min(),
          in.max(),           in.sum(),         in.l1(),          in.l2(),           in.spread()};
}

bool decode_histogram(const proto::Histogram& in, Histogram& out) {
  if (in.counts().empty()) return true;
  out = {{in.edges().begin(), in.edges().end()}, counts(in.counts())};
  return out.edges.size() == out.counts.size() + 1 &&
         std::ranges::adjacent_find(out.edges, std::not_fn(std::less{})) == out.edges.end();
}

bool decode_result(const proto::Value& in, const ReductionList& list, Result& out) {
  if (static_cast<std::size_t>(in.extras_size()) != list.extras.size()) return false;
  out.summary = decode_summary(in.summary());
  if (list.request->needs_abs_summary()) out.abs_summary = decode_summary(in.abs_summary());
  for (const auto at : list.positions) out.extras.push_back(in.extras(static_cast<int>(at)));
  return decode_histogram(in.histogram(), out.histogram) &&
         decode_histogram(in.abs_histogram(), out.abs_histogram);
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
  out.set_is_sorted(header.is_sorted);
  out.set_previous_segment_id(header.previous_segment_id);
  out.set_producer("tensortap " TENSORTAP_VERSION);
}

void encode(const Block& block, proto::Index& out) {
  out.add_block_modes(static_cast<proto::Mode>(block.end.step.mode));
  out.add_block_numbers(block.end.step.number);
  out.add_block_globals(block.end.step.global);
  out.add_block_has_values(block.has_values);
  out.add_block_wall_times(block.end.wall_time);
  out.add_block_loss_scales(block.end.loss_scale);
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
  out.set_is_trainable(tensor.is_trainable);
  out.set_is_optimized(tensor.is_optimized);
  if (tensor.placement) {
    auto& placement = *out.mutable_placement();
    placement.set_part(tensor.placement->part);
    placement.set_parts(tensor.placement->parts);
    assign(placement.mutable_whole_shape(), tensor.placement->whole_shape);
  }
}

void encode(std::uint32_t id, const Request& request, proto::ReductionList& out) {
  out.set_id(id);
  for (const auto& reduction : request.reductions()) out.add_names(reduction.name);
  for (const auto& extra : request.extras()) out.add_extras(extra.name);
}

void encode(const Result& result, proto::Arrays& out) {
  result.histogram.counts.empty() ? out.clear_histogram()
                                  : encode(result.histogram, *out.mutable_histogram());
  result.abs_histogram.counts.empty() ? out.clear_abs_histogram()
                                      : encode(result.abs_histogram, *out.mutable_abs_histogram());
  std::span<const std::int64_t> exponents(result.exponents);
  while (!exponents.empty() && exponents.back() == 0)
    exponents = exponents.first(exponents.size() - 1);
  const auto first = std::ranges::find_if(exponents, std::identity()) - exponents.begin();
  out.set_first_exponent(first);
  assign(out.mutable_exponents(), exponents.subspan(first));
  assign(out.mutable_channel_rms(), result.channel_rms);
  assign(out.mutable_sketch(), result.sketch);
}

bool decode(const proto::Arrays& in, Result& out) {
  if (std::uint64_t{in.first_exponent()} + in.exponents_size() > exponent_bins) return false;
  if (in.exponents_size() > 0) {
    out.exponents.assign(exponent_bins, 0);
    std::ranges::transform(in.exponents(), out.exponents.begin() + in.first_exponent(), count);
  }
  out.channel_rms.assign(in.channel_rms().begin(), in.channel_rms().end());
  if (in.sketch_size() != 0 && in.sketch_size() != sketch_size) return false;
  out.sketch.assign(in.sketch().begin(), in.sketch().end());
  return decode_histogram(in.histogram(), out.histogram) &&
         decode_histogram(in.abs_histogram(), out.abs_histogram);
}

bool parse(const Frame& frame, proto::Record& out) {
  return frame.state == Frame::State::whole &&
         out.ParseFromArray(frame.message.data(), static_cast<int>(frame.message.size()));
}

bool read_raw(FrameReader& file, const Frame& frame, Bytes& raw) {
  if (frame.payload_bytes != raw.size) return false;
  const std::shared_ptr<std::byte[]> data(new std::byte[raw.size]);
  raw.data = {data, data.get()};
  return file.read_payload(frame, {reinterpret_cast<char*>(data.get()), raw.size});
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
          header.overwritten_writers(),
          header.format_version(),
          header.is_sorted(),
          header.previous_segment_id()};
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

void decode(const proto::Definitions& definitions, SegmentIndex& into, SharedInfos& infos) {
  for (const auto& in : definitions.tensors()) {
    if (in.name().size() > max_name_bytes || into.tensors->contains(in.id())) continue;
    const bool known_kind = proto::Tensor::Kind_IsValid(in.kind());
    TensorInfo tensor{in.name(),
                      known_kind ? static_cast<TensorKind>(in.kind()) : TensorKind::saved_tensor,
                      in.layer(),
                      in.layer_class(),
                      call_of(in.call()),
                      in.key(),
                      strings(in.collections()),
                      strings(in.aliases())};
    tensor.is_trainable = in.is_trainable();
    tensor.is_optimized = in.is_optimized();
    if (in.has_placement()) {
      const auto& placement = in.placement();
      tensor.placement = {count(placement.part()), count(placement.parts()),
                          counts(placement.whole_shape())};
    }
    into.define(in.id(), infos.share(std::move(tensor)));
  }
  for (const auto& in : definitions.reduction_lists()) {
    auto names = strings(in.names());
    if (std::max<std::size_t>(names.size(), in.extras_size()) > max_reductions) continue;
    std::erase_if(names, std::not_fn(is_known_reduction));
    ReductionList list{std::make_shared<const Request>(names), strings(in.extras())};
    for (const auto& extra : list.request->extras()) {
      list.positions.push_back(std::ranges::find(list.extras, extra.name) - list.extras.begin());
    }
    if (std::ranges::count(list.positions, list.extras.size()) > 0) continue;
    into.reduction_lists.try_emplace(in.id(), std::move(list));
  }
}

std::optional<std::vector<Block>> decode_blocks(const proto::Index& in) {
  const int count = in.block_modes_size();
  for (const int size :
       {in.block_numbers_size(), in.block_globals_size(), in.block_has_values_size(),
        in.block_wall_times_size(), in.block_loss_scales_size()}) {
    if (size != count) return std::nullopt;
  }
  std::vector<Block> blocks;
  blocks.reserve(count);
  for (int i = 0; i < count; ++i) {
    const auto step = decode_step(in.block_modes(i), in.block_numbers(i), in.block_globals(i));
    if (!step) return std::nullopt;
    blocks.push_back({{*step, in.block_wall_times(i), in.block_loss_scales(i)},
                      i < in.block_ends_size() ? in.block_ends(i) : 0,
                      in.block_has_values(i)});
  }
  return blocks;
}

DType decode_dtype(std::uint64_t number) {
  return number <= static_cast<std::uint64_t>(last_dtype) ? static_cast<DType>(number)
                                                          : DType::unknown;
}

std::optional<Measurement> decode(const proto::Value& value, std::uint64_t payload_bytes,
                                  const SegmentIndex& index) {
  Measurement out;
  out.dtype = decode_dtype(value.dtype());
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
    if (!decode_result(value, list->second, out.result)) return std::nullopt;
    out.request = list->second.request;
  }
  return out;
}

}  // namespace tensortap::detail
