#include "tensortap/store/tensorboard/events.h"

#include <algorithm>
#include <array>
#include <variant>

#include "tensorboard.pb.h"
#include "tensortap/base/collections.h"
#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"
#include "tensortap/store/crc32c.h"
#include "tensortap/store/layout.h"

namespace tensortap::detail {
namespace {

void append_little_endian(std::uint64_t number, unsigned bytes, std::string& out) {
  for (unsigned i = 0; i < bytes; ++i) out.push_back(static_cast<char>(number >> (8 * i)));
}

// A TFRecord: the length and the message, each followed by its checksum.
std::string framed(const tensorboard::Event& event) {
  const std::string message = event.SerializeAsString();
  std::string record;
  record.reserve(message.size() + 16);
  append_little_endian(message.size(), 8, record);
  append_little_endian(masked_crc(record), 4, record);
  record += message;
  append_little_endian(masked_crc(message), 4, record);
  return record;
}

// Built-in collections overlap, as outputs and layers do, so only the first of them gets a chart.
std::vector<std::string> groups_of(const TensorInfo& tensor) {
  std::vector<std::string> groups;
  bool has_built_in = false;
  for (const auto& name : tensor.collections) {
    const bool built_in = std::ranges::count(built_in_collections, name, &BuiltInCollection::name);
    if (!built_in || !has_built_in) groups.push_back(name);
    has_built_in |= built_in;
  }
  if (groups.empty()) groups.emplace_back("default");
  return groups;
}

const Request& request_for_raw() {
  static const Request request = [] {
    std::vector<std::string> names(ten_statistics().begin(), ten_statistics().end());
    names.emplace_back("histogram");
    return Request(names);
  }();
  return request;
}

void encode(const Result& result, bool absolute, tensorboard::Histogram& out) {
  const Summary& all = result.summary;
  const Histogram& histogram = absolute ? result.abs_histogram : result.histogram;
  out.Clear();
  // TensorBoard takes these for the outer edges.
  out.set_min(absolute ? histogram.edges.front() : all.min);
  out.set_max(absolute ? std::max(-all.min, all.max) : all.max);
  out.set_num(static_cast<double>(all.finite));
  out.set_sum(absolute ? all.l1 : all.sum);
  out.set_sum_squares(all.l2 * all.l2);
  for (std::size_t i = 0; i < histogram.counts.size(); ++i) {
    out.add_bucket_limit(histogram.edges[i + 1]);
    out.add_bucket(static_cast<double>(histogram.counts[i]));
  }
}

class Encoder {
 public:
  Encoder(const TensorInfo& tensor, const StepEnd& at, std::int64_t rank)
      : groups_(groups_of(tensor)),
        mode_(folder_of(at.step.mode)),
        plain_tag_(rank == 0 ? concat("/", tensor.name)
                             : concat("/", tensor.name, "/", worker_name(rank))),
        reduction_tag_(concat("/reductions/", tensor.name, "/", worker_name(rank))),
        value_(event_.mutable_summary()->add_value()) {
    event_.set_wall_time(at.wall_time);
    event_.set_step(at.step.number);
  }

  void add_scalar(double number) {
    value_->set_simple_value(static_cast<float>(number));
    add(mode_, plain_tag_);
  }

  void add_reductions(const NamedNumbers& numbers) {
    for (const auto& [name, number] : numbers) {
      value_->set_simple_value(
          std::visit([](auto held) { return static_cast<float>(held); }, number));
      add(mode_ + "/" + name, reduction_tag_);
    }
  }

  void add_histogram(const Result& result, bool absolute) {
    if ((absolute ? result.abs_histogram : result.histogram).counts.empty()) return;
    encode(result, absolute, *value_->mutable_histo());
    add(mode_, (absolute ? "/abs" : "") + plain_tag_);
  }

  std::vector<EventRecord> take() { return std::move(events_); }

 private:
  void add(const std::string& folder, const std::string& tag) {
    for (const auto& group : groups_) {
      value_->set_tag(group + tag);
      events_.push_back({folder, framed(event_)});
    }
  }

  std::vector<std::string> groups_;
  std::string mode_;
  std::string plain_tag_;
  std::string reduction_tag_;
  tensorboard::Event event_;
  tensorboard::Summary::Value* value_;
  std::vector<EventRecord> events_;
};

}  // namespace

std::string_view folder_of(Mode mode) {
  constexpr std::array<std::string_view, 4> folders{"train", "eval", "predict", "global"};
  return folders.at(index_of(mode));
}

bool events_need_raw(const Measurement& measurement) {
  return measurement.raw && (!measurement.request || is_single(measurement));
}

std::vector<EventRecord> events_of(const TensorInfo& tensor, const Measurement& measurement,
                                   const StepEnd& at, std::int64_t rank,
                                   const NamedNumbers& loose) {
  Encoder encoder(tensor, at, rank);
  const auto add_all = [&](const Result& result, const Request& request) {
    encoder.add_reductions(loose.empty() ? numbers_of(result, request) : loose);
    for (const bool absolute : {false, true}) encoder.add_histogram(result, absolute);
  };
  if (is_single(measurement)) {
    // A tag is a scalar or a histogram, never both.
    encoder.add_scalar(single_value(measurement));
    const bool of_layer =
        !tensor.layer.empty() && !std::ranges::count(tensor.collections, "losses");
    if (of_layer && measurement.request) {
      encoder.add_reductions(numbers_of(measurement.result, *measurement.request));
    }
  } else if (measurement.request) {
    add_all(measurement.result, *measurement.request);
  } else if (measurement.raw) {
    add_all(computed_answer(measurement, request_for_raw()), request_for_raw());
  } else {
    encoder.add_reductions(loose);
  }
  return encoder.take();
}

std::string opening_record() {
  tensorboard::Event event;
  event.set_wall_time(wall_time());
  event.set_file_version("brain.Event:2");
  return framed(event);
}

}  // namespace tensortap::detail
