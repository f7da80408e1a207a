#include "tensortap/recorder/checks.h"

#include "tensortap/base/pattern.h"
#include "tensortap/base/tensor_info.h"
#include "tensortap/base/text.h"
#include "tensortap/recorder/selection.h"
#include "tensortap/stats/request.h"

namespace tensortap::detail {
namespace {

void check_patterns(const std::vector<std::string>& patterns) {
  for (const auto& text : patterns) [[maybe_unused]]
    const Pattern compiled(text);
}

void check_at_least(std::int64_t least, std::optional<std::int64_t> value, std::string_view name) {
  if (value && *value < least)
    fail(Error::Kind::argument, name, " must be ", least, " or more, not ", *value, ".");
}

}  // namespace

void check_name(std::string_view name, std::string_view what) {
  // This leaves room for the prefixes and suffixes that are added to a name.
  constexpr std::size_t longest = max_name_bytes / 2;
  if (name.empty()) fail(Error::Kind::argument, "the name of ", what, " is empty. Give it one.");
  if (name.size() > longest) {
    fail(Error::Kind::argument, "the name of ", what, ", ", quote(name), ", has ", name.size(),
         " bytes. Shorten it to ", longest, ".");
  }
  if (!is_utf8(name))
    fail(Error::Kind::argument, "the name of ", what, ", ", quote(name), ", must be UTF-8.");
}

void check(const ReductionConfig& config) {
  if (Request(config.reductions).empty() && !config.save_raw_tensor && !config.save_shape) {
    fail(Error::Kind::argument,
         "this ReductionConfig asks for nothing. Name some reductions, such as 'mean', "
         "or set save_raw_tensor or save_shape.");
  }
}

void check(const SaveConfig& config) { [[maybe_unused]] const Schedule schedule(config); }

void check(const Collection& collection) {
  check_name(collection.name, "a collection");
  check_patterns(collection.include_regex);
  if (collection.reduction_config) check(*collection.reduction_config);
  if (collection.save_config) check(*collection.save_config);
}

void check(const Options& options) {
  check(options.save_config);
  if (options.reduction_config) check(*options.reduction_config);
  check_patterns(options.include_regex);
  check_at_least(1, options.save_interval, "save_interval");
  check_at_least(1, options.max_queue_bytes, "max_queue_bytes");
  check_at_least(1, options.max_bytes, "max_bytes");
  check_at_least(1, options.max_snapshots, "max_snapshots");
  check_at_least(1, options.max_snapshot_bytes, "max_snapshot_bytes");
  check_at_least(0, options.resume_from_step, "resume_from_step");
  if (options.overwrite && options.resume_from_step) {
    fail(Error::Kind::argument,
         "overwrite would remove the run that resume_from_step continues. Set only one.");
  }
}

}  // namespace tensortap::detail
