#include "tensortap/store/tensorboard/export.h"

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

void export_tensor(WorkerLog& log, const WorkerLog::Tensor& tensor, EventFiles& files,
                   Warnings& warnings, StepCounts& next) {
  log.for_each_step(tensor, Mode::GLOBAL, [&](const WorkerLog::Location& location) {
    const Step& step = location.end.step;
    if (step.number < next[index_of(step.mode)]) return;
    const auto value = log.read_for_numbers(location, Detail::vectors);
    if (!value) {
      warnings.once("damaged events of " + tensor.info.name,
                    concat("records of ", quote(tensor.info.name), " in ", log.file_of(location),
                           " are damaged. They are left out of the TensorBoard events."));
      return;
    }
    files.append(events_of(tensor.info, *value, value->saved_numbers(), value->end,
                           files.run().rank, files.tag_kinds()));
    next[index_of(step.mode)] = step.number + 1;
  });
}

}  // namespace

NextSteps export_log(WorkerLog& log, EventFiles& files, Warnings& warnings,
                     const std::function<void()>& on_tensor) {
  NextSteps next;
  for (const auto& name : log.names()) {
    const auto& tensor = *log.tensor(name);
    if (tensor.info.kind != TensorKind::snapshot) {
      export_tensor(log, tensor, files, warnings, next[name]);
    }
    on_tensor();
  }
  files.flush();
  return next;
}

void export_tensorboard(RunReader& run, const std::filesystem::path& folder,
                        const std::function<void(std::size_t, std::size_t)>& progress) {
  std::size_t total = 0;
  for (const auto& [rank, log] : run.logs()) {
    refuse_other_runs(find_events(folder, {run.folder(), rank}), folder);
    total += log.names().size();
  }
  std::size_t done = 0;
  for (auto& [rank, log] : run.logs()) {
    const WorkerFiles worker{run.folder(), rank};
    EventFiles files(folder, worker, real_disk());
    const Paths earlier = find_events(folder, worker).of_this_run;
    try {
      export_log(log, files, run.warnings(), [&] { progress(++done, total); });
    } catch (...) {
      files.discard();
      throw;
    }
    remove_events(earlier);
    log.release();
  }
}

}  // namespace tensortap::detail
