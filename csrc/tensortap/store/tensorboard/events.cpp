#include "tensortap/store/tensorboard/events.h"

#include <algorithm>
#include <array>
#include <set>
#include <system_error>
#include <utility>
#include <variant>

#include "tensorboard.pb.h"
#include "tensortap/base/collections.h"
#include "tensortap/base/text.h"
#include "tensortap/store/crc32c.h"
#include "tensortap/store/frame.h"

namespace tensortap::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t buffer_bytes = std::size_t{64} * 1024;
constexpr std::string_view name_prefix = "events.out.tfevents.";

// Returns the event as a TFRecord: the length and the message, each followed by its checksum.
std::string framed(const tensorboard::Event& event) {
  const std::string message = event.SerializeAsString();
  std::string record;
  record.reserve(message.size() + 16);
  put_uint(record, message.size(), 8);
  put_uint(record, masked_crc(record), 4);
  record += message;
  put_uint(record, masked_crc(message), 4);
  return record;
}

// Returns the record with which each event file begins.
std::string opening_record() {
  tensorboard::Event event;
  event.set_wall_time(wall_time());
  event.set_file_version("brain.Event:2");
  return framed(event);
}

std::string_view folder_of(Mode mode) {
  constexpr std::array<std::string_view, 4> folders{"train", "eval", "predict", "global"};
  return folders.at(index_of(mode));
}

// Returns the collections under which the tensor gets a chart. Built-in collections such as
// `outputs` and `layers` overlap, so only the first of them is used.
std::vector<std::string> groups_of(const TensorInfo& tensor) {
  std::vector<std::string> groups;
  bool has_built_in = false;
  for (const auto& name : tensor.collections) {
    const bool built_in = std::ranges::any_of(built_in_collections, [&](const auto& one) {
      return one.name == name && !one.joins_defaults;
    });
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
  // TensorBoard uses min and max as the outer edges of the histogram.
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
  Encoder(const TensorInfo& tensor, const StepEnd& at, std::int64_t rank, TagKinds& kinds)
      : kinds_(kinds),
        groups_(groups_of(tensor)),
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

  void add_histograms(const Result& result) {
    for (const bool absolute : {false, true}) {
      if ((absolute ? result.abs_histogram : result.histogram).counts.empty()) continue;
      encode(result, absolute, *value_->mutable_histo());
      add(mode_, (absolute ? "/abs" : "") + plain_tag_);
    }
  }

  std::vector<EventRecord> take() { return std::move(events_); }

 private:
  void add(const std::string& folder, const std::string& tag) {
    for (const auto& group : groups_) {
      value_->set_tag(group + tag);
      const bool is_histogram = value_->has_histo();
      if (folder == mode_ &&
          kinds_.try_emplace({folder, value_->tag()}, is_histogram).first->second != is_histogram) {
        value_->mutable_tag()->append(is_histogram ? "/histogram" : "/scalar");
      }
      events_.push_back({folder, framed(event_)});
    }
  }

  TagKinds& kinds_;
  std::vector<std::string> groups_;
  std::string mode_;
  std::string plain_tag_;
  std::string reduction_tag_;
  tensorboard::Event event_;
  tensorboard::Summary::Value* value_;
  std::vector<EventRecord> events_;
};

std::string worker_suffix(const WorkerFiles& run) { return ".tensortap." + worker_name(run.rank); }

// Identifies the run by its path relative to `folder`, which stays the same when both are moved.
std::string run_suffix(const fs::path& folder, const WorkerFiles& run) {
  std::error_code ignored;
  const fs::path relative = fs::proximate(run.folder / ".", folder / ".", ignored) / "";
  return concat(".", std::to_string(crc32c(relative.lexically_normal().string())),
                worker_suffix(run));
}

// Returns an absolute path, because the job may change its working directory later.
fs::path local_folder(const fs::path& folder) {
  if (folder.empty() || folder.string().find("://") != std::string::npos) {
    fail(Error::Kind::argument, "TensorBoard events cannot go to ", quote(folder.string()),
         ". Name a local or mounted folder.");
  }
  return fs::absolute(folder);
}

WorkerLock lock_worker(const fs::path& folder, const WorkerFiles& run) {
  try {
    create_folder(folder);
    return WorkerLock(folder / (worker_name(run.rank) + ".tensorboard-lock"));
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::exists) {
      fail(error.kind(), "TensorBoard events of ", worker_name(run.rank), " are being written to ",
           quote(folder.string()), " now. Choose another folder, or wait until that has ended.");
    }
    fail(error.kind(), error.what(), " Choose a folder for TensorBoard that can be written.");
  }
}

}  // namespace

std::vector<EventRecord> events_of(const TensorInfo& tensor, const Measurement& measurement,
                                   const NamedNumbers& saved, const StepEnd& at, std::int64_t rank,
                                   TagKinds& kinds) {
  Encoder encoder(tensor, at, rank, kinds);
  if (is_single(measurement)) {
    encoder.add_scalar(single_value(measurement));
    const bool of_layer =
        !tensor.layer.empty() && !std::ranges::count(tensor.collections, "losses");
    if (of_layer && measurement.request) encoder.add_reductions(saved);
  } else if (measurement.raw && !measurement.request) {
    const Result computed = computed_answer(measurement, request_for_raw());
    encoder.add_reductions(saved.empty() ? numbers_of(computed, request_for_raw()) : saved);
    encoder.add_histograms(computed);
  } else {
    encoder.add_reductions(saved);
    if (measurement.request) encoder.add_histograms(measurement.result);
  }
  return encoder.take();
}

FoundEvents find_events(const fs::path& folder, const WorkerFiles& run) {
  const std::string of_worker = worker_suffix(run);
  const std::string of_run = run_suffix(folder, run);
  FoundEvents found;
  const auto consider = [&](const fs::path& path) {
    const std::string name = path.filename().string();
    if (!name.starts_with(name_prefix) || !name.ends_with(of_worker)) return;
    (name.ends_with(of_run) ? found.of_this_run : found.of_other_runs).push_back(path);
  };
  for (const Mode mode : {Mode::TRAIN, Mode::EVAL, Mode::PREDICT, Mode::GLOBAL}) {
    list_folder(folder / folder_of(mode), IfUnreadable::skip, [&](const fs::path& entry) {
      consider(entry);
      list_folder(entry, IfUnreadable::skip, consider);
    });
  }
  return found;
}

void remove_events(const Paths& paths) {
  remove_files(paths, "Choose another folder for TensorBoard.");
}

void refuse_other_runs(const FoundEvents& found, const fs::path& folder) {
  if (found.of_other_runs.empty()) return;
  fail(Error::Kind::exists, quote(folder.string()),
       " holds the TensorBoard events of another run, and their curves would mix. Give each run a "
       "folder of its own, or remove that one.");
}

EventFiles::EventFiles(const fs::path& folder, const WorkerFiles& run, std::shared_ptr<Disk> disk)
    : folder_(local_folder(folder)),
      run_(run),
      disk_(std::move(disk)),
      lock_(lock_worker(folder_, run_)) {}

std::uint64_t EventFiles::bytes_of(const std::vector<EventRecord>& events) const {
  std::uint64_t bytes = 0;
  std::set<std::string_view> new_folders;
  for (const auto& [folder, record] : events) {
    bytes += record.size();
    if (!files_.contains(folder) && new_folders.insert(folder).second) {
      bytes += opening_record().size();
    }
  }
  return bytes;
}

void EventFiles::append(const std::vector<EventRecord>& events) {
  for (const auto& [folder, record] : events) {
    File& file = file_in(folder);
    file.buffer += record;
    bytes_ += record.size();
    if (file.buffer.size() < buffer_bytes) continue;
    file.output->write(file.buffer);
    file.buffer.clear();
  }
}

void EventFiles::flush() {
  for (auto& [folder, file] : files_) {
    file.output->write(file.buffer);
    file.buffer.clear();
  }
}

void EventFiles::discard() {
  Paths paths;
  for (const auto& [folder, file] : files_) paths.push_back(file.path);
  files_.clear();
  tag_kinds_.clear();
  bytes_ = 0;
  remove_events(paths);
}

EventFiles::File& EventFiles::file_in(const std::string& folder) {
  if (const auto found = files_.find(folder); found != files_.end()) return found->second;
  create_folder(folder_ / folder);
  // TensorBoard reads a folder's files in the order of their names.
  std::string time = std::to_string(static_cast<std::int64_t>(wall_time() * 1e6));
  time.insert(time.size() - std::min<std::size_t>(6, time.size()), 1, '.');
  File file{.path = folder_ / folder / concat(name_prefix, time, run_suffix(folder_, run_)),
            .buffer = opening_record()};
  file.output = disk_->create(file.path);
  bytes_ += file.buffer.size();
  return files_.emplace(folder, std::move(file)).first->second;
}

}  // namespace tensortap::detail
