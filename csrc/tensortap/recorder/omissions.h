#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {

/// Warns about the modules, gradients and collections that were selected but never recorded.
class Omissions {
 public:
  /// See Setup::advice_for_unseen_modules.
  Omissions(Selection& selection, Catalog& catalog, Warnings& warnings,
            std::optional<std::string> advice)
      : selection_(selection), catalog_(catalog), warnings_(warnings), advice_(std::move(advice)) {}

  /// Says that this gradient is to be saved in the open step.
  void expect(const TensorEntry& gradient) {
    if (gradient.last_step() < 0 && !warned_of_gradients_) expected_.push_back(&gradient);
  }
  /// Call it after a saved step in which every module call was reported.
  void after_saved_step(Mode mode, bool had_backward);
  /// Call it at the end of the recording.
  void close(bool has_optimizer);

 private:
  bool is_missed(Layer& layer);
  std::string unseen_modules();
  std::string missing_gradients();
  void warn(const std::vector<std::string>& sentences);

  Selection& selection_;
  Catalog& catalog_;
  Warnings& warnings_;
  std::optional<std::string> advice_;
  std::vector<const TensorEntry*> expected_;
  std::vector<const TensorEntry*> expected_without_backward_;
  bool had_saved_step_ = false;
  bool had_gradient_ = false;
  bool checked_modules_ = false;
  bool warned_of_gradients_ = false;
};

}  // namespace tensortap::detail
