#pragma once

#include <c10/util/Exception.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

/// A temporary folder for a run, and the warnings that this thread gets while it exists.
class RunFolder : c10::WarningHandler {
 public:
  RunFolder() {
    std::string name = std::filesystem::temp_directory_path() / "tensortap-XXXXXX";
    TORCH_CHECK(mkdtemp(name.data()) != nullptr, "cannot make ", name);
    path = name;
  }
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder() override {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::filesystem::path path;
  std::vector<std::string> warnings;

 private:
  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};
