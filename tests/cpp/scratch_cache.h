#pragma once

#include <cstdlib>
#include <filesystem>

#include "scratch_folder.h"

/// While it lives, compiled kernels go to a new folder and not to the user's cache.
class ScratchCache {
 public:
  ScratchCache() { setenv("XDG_CACHE_HOME", folder_.path().c_str(), 1); }

  std::filesystem::path kernels() const { return folder_.path() / "tensortap" / "kernels"; }

 private:
  ScratchFolder folder_;
};
