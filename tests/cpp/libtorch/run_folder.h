#pragma once

#include <c10/util/Exception.h>

#include <filesystem>
#include <string>
#include <vector>

#include "scratch_folder.h"

/// A temporary folder for a run, and the warnings that this thread gets while it exists.
class RunFolder : c10::WarningHandler {
  ScratchFolder folder_;

 public:
  std::filesystem::path path = folder_.path();
  mutable std::vector<std::string> warnings;

 private:
  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};
