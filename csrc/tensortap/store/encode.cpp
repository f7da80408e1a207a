#include "tensortap/store/codec.h"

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

}  // namespace tensortap::detail
