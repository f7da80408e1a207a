#include "tensortap/store/segment.h"

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/codec.h"
#include "tensortap/store/column_segment.h"
#include "tensortap/store/pieces.h"
#include "tensortap/store/row_segment.h"

namespace tensortap::detail {
namespace {

// This is twice as long as NFS keeps a file's attributes.
constexpr auto longest_wait_for_bytes = std::chrono::minutes(2);

std::uint64_t id_of(const std::optional<Header>& header) { return header ? header->segment_id : 0; }

std::optional<Header> header_of(FrameReader& file, const std::filesystem::path& path) {
  proto::Record record;
  const auto header_at = [&](std::optional<std::uint64_t> offset) {
    return offset && parse(file.read(*offset), record) && record.has_header();
  };
  if (header_at(0) || header_at(file.find_next(0))) return decode(record.header(), path);
  return std::nullopt;
}

// If both copies of the header are damaged, the first intact record tells the format.
bool has_format_1(FrameReader& file, const std::optional<Header>& header) {
  if (header) return header->version <= 1;
  proto::Record record;
  for (auto offset = file.find_next(0); offset; offset = file.find_next(*offset)) {
    if (parse(file.read(*offset), record)) return !record.has_chunk() && !record.has_contents();
  }
  return false;
}

template <typename Action>
auto retry_if_replaced(int tries, const Action& action) {
  while (true) {
    try {
      return action();
    } catch (const FileReplacedError&) {
      if (--tries < 0) throw;
    }
  }
}

}  // namespace

std::shared_ptr<Segment> Segment::open(const WorkerFiles& files, std::int64_t number,
                                       const std::shared_ptr<ReaderState>& state) {
  return retry_if_replaced(max_replacements, [&] {
    FrameReader file(files.segment(number), *files.system);
    const auto header = header_of(file, files.segment(number));
    std::shared_ptr<Segment> segment;
    if (has_format_1(file, header)) {
      segment = std::make_shared<RowSegment>(files, number, state);
    } else {
      segment = std::make_shared<ColumnSegment>(files, number, state);
    }
    segment->update(file, header);
    return segment;
  });
}

std::optional<Header> Segment::read_header(const WorkerFiles& files, std::int64_t number) {
  return retry_if_replaced(max_replacements, [&] {
    FrameReader file(files.segment(number), *files.system);
    return header_of(file, files.segment(number));
  });
}

Segment::Segment(WorkerFiles files, std::int64_t number, std::shared_ptr<ReaderState> state)
    : files_(std::move(files)),
      number_(number),
      path_(files_.segment(number)),
      state_(std::move(state)),
      record_(std::make_unique<proto::Record>()) {}

Segment::~Segment() = default;

bool Segment::refresh(bool is_live) {
  is_followed_ = is_live;
  return retry_if_replaced(max_replacements, [&] {
    FileSystem& system = *files_.system;
    if (system.is_remote() && !awaited_ && joined_status(system, path_) == status_) return true;
    FrameReader file(path_, system);
    const auto header = read_header(file);
    if (header && std::max(header->version, 1U) != version()) return false;
    if (scanned_ > 0 && id_of(header) != id_of(index_.header)) return false;

    // The sorted file has the same blocks, so what was read from the old one stays valid.
    const std::size_t blocks = index_.blocks.size();
    if (header && index_.header && header->is_sorted && !index_.header->is_sorted) {
      if (!damaged_.empty()) return false;
      clear();
    }
    const auto is_intact = [&](std::uint64_t at) {
      const Frame frame = file.read(at);
      return frame.state == Frame::State::whole && (version() == 1 || file.payload(frame));
    };
    if (file.size() < size_ || std::ranges::any_of(damaged_, is_intact)) return false;
    update(file, header);
    return index_.blocks.size() >= blocks;
  });
}

void Segment::clear() {
  index_ = {};
  scanned_ = size_ = 0;
  awaited_.reset();
}

void Segment::update(FrameReader& file, const std::optional<Header>& header) {
  if (file.size() != size_ || awaited_) {
    release();
    index_.header = header;
    if (scanned_ == 0 && header && load_index(file.size())) scanned_ = file.size();
    scan(file, scanned_, file.size(), index_);
    size_ = file.size();
    after_scan();
    record_ = std::make_unique<proto::Record>();  // The contents of a segment take much memory.
  }
  if (files_.system->is_remote()) {
    status_ = joined_status(*files_.system, path_);
    if (status_ && status_->size != size_) status_.reset();
  }
}

bool Segment::has_changed() const {
  return joined_status(*files_.system, path_).value_or(FileStatus{~size_}).size != size_;
}

std::optional<Header> Segment::read_header(FrameReader& file) const {
  return header_of(file, path_);
}

void Segment::check_is_same(const std::optional<Header>& header) {
  if (id_of(header) == id_of(index_.header)) return;
  release();
  fail(Error::Kind::storage, quote(path_.string()),
       " was overwritten after the run was opened. Open the run again.");
}

void Segment::scan(FrameReader& file, std::uint64_t& offset, std::uint64_t to, SegmentIndex& into) {
  const bool is_own = &into == &index_;
  const bool may_wait = is_own && is_followed_;
  const auto awaited = is_own ? std::exchange(awaited_, std::nullopt) : std::nullopt;
  std::optional<std::uint64_t> damage;
  // Only chunks follow the end of a sorted segment.
  while (offset < to && !(into.end && version() > 1)) {
    const Frame frame = file.read(offset);
    if (frame.state == Frame::State::cut_off) break;
    const bool is_parsed = parse(frame, *record_);
    if (may_wait && !damage && (!is_parsed || (record_->has_chunk() && !file.payload(frame)))) {
      awaited_ = awaited;
      if (waits_for_bytes_at(offset)) return;
    }
    if (is_parsed && index_record(frame, offset, into)) {
      if (damage) report_damage(*std::exchange(damage, std::nullopt), offset, into);
      offset = frame.end;
      continue;
    }
    if (!damage && frame.state != Frame::State::whole && is_own) damaged_.insert(offset);
    damage = damage.value_or(offset);
    const bool length_known = frame.state != Frame::State::damaged_header;
    const auto next = length_known ? frame.end : file.find_next(offset);
    if (!next) break;
    offset = *next;
  }
  if (damage) report_damage(*damage, to, into);
}

// On a shared file system, bytes that another host has just written may read as zeros for a while.
// Going past them would show later steps without the earlier ones.
bool Segment::waits_for_bytes_at(std::uint64_t offset) {
  const auto now = std::chrono::steady_clock::now();
  const bool is_known = awaited_ && awaited_->first == offset;
  const bool is_overdue = is_known && now - awaited_->second >= longest_wait_for_bytes;
  if (is_overdue || damaged_.contains(offset)) {
    awaited_.reset();
  } else if (!is_known) {
    awaited_.emplace(offset, now);
  }
  return awaited_.has_value();
}

void Segment::report_damage(std::uint64_t from, std::uint64_t to, const SegmentIndex& so_far) {
  std::string near;
  if (!so_far.blocks.empty()) {
    const Step& step = so_far.blocks.back().end.step;
    near = concat(", near ", name_of(step.mode), " step ", step.number, ",");
  }
  state_->warnings->once(
      concat(path_.string(), from),
      concat("bytes ", from, " to ", to, " of ", quote(path_.string()), near,
             " are damaged. The records there are lost; all others can be read."));
}

}  // namespace tensortap::detail
