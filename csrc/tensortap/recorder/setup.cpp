#include "tensortap/recorder/setup.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "tensortap/base/text.h"
#include "tensortap/recorder/checks.h"
#include "tensortap/store/tensorboard/live_export.h"
#include "tensortap/store/writer.h"

namespace tensortap::detail {
namespace {

std::int64_t from_environment(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == 0) return otherwise;
  std::int32_t number = 0;
  const char* end = text + std::strlen(text);
  const auto [stop, error] = std::from_chars(text, end, number);
  if (error != std::errc{} || stop != end) {
    fail(Error::Kind::argument, "the variable ", name, " must be a whole number, not ", quote(text),
         ". Correct it or unset it.");
  }
  return number < 0 ? otherwise : number;  // Launchers set -1 for a job that is not distributed.
}

}  // namespace

Setup checked(Setup setup) {
  check(setup.options);
  const std::string folder = setup.out_dir.string();
  if (folder.empty()) fail(Error::Kind::argument, "out_dir is empty. Name a folder.");
  if (folder.find("://") != std::string::npos) {
    fail(Error::Kind::argument, "out_dir ", quote(folder),
         " is a URL. Name a local or mounted folder.");
  }
  if (!setup.rank) setup.rank = from_environment("RANK", 0);
  if (!setup.world_size) setup.world_size = from_environment("WORLD_SIZE", 1);
  setup.world_size = std::max(*setup.world_size, *setup.rank + 1);
  return setup;
}

std::optional<WriterOptions> writer_options(const Setup& setup) {
  const Options& options = setup.options;
  const bool all = options.include_workers == Workers::all;
  if (options.dry_run || (!all && *setup.rank != 0)) return std::nullopt;
  auto tensorboard_dir = options.tensorboard_dir;
  if (options.export_tensorboard && !tensorboard_dir) {
    tensorboard_dir = default_tensorboard_dir(setup.out_dir);
  }
  return WriterOptions{.log = {.folder = setup.out_dir,
                               .header = {.rank = *setup.rank,
                                          .world_size = *setup.world_size,
                                          .writers = all ? *setup.world_size : 1},
                               .overwrite = options.overwrite,
                               .resume_from_step = options.resume_from_step,
                               .max_bytes = options.max_bytes},
                       .tensorboard_dir = tensorboard_dir,
                       .max_queue_bytes = static_cast<std::size_t>(options.max_queue_bytes),
                       .patience = setup.patience,
                       .interrupted = setup.interrupted};
}

}  // namespace tensortap::detail
