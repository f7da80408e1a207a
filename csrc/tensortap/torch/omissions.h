#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {

/// Names, in one warning, what was selected but could not be recorded.
class Omissions {
 public:
  Omissions(Selection& selection, Catalog& catalog, Warnings& warnings,
            std::string remedy_for_unseen)
      : selection_(selection),
        catalog_(catalog),
        warnings_(warnings),
        remedy_(std::move(remedy_for_unseen)) {}

  /// A gradient that is due in the open step.
  void expect(Slot& gradient) {
    if (gradient.last_step < 0 && !told_of_gradients_) expected_.push_back(&gradient);
  }
  /// For a step in which every module call was followed.
  void end_followed_step(Mode mode, bool had_backward);
  void close(bool has_optimizer);

 private:
  std::string unseen_modules();
  std::string missing_gradients();
  void warn(const std::vector<std::string>& parts);

  Selection& selection_;
  Catalog& catalog_;
  Warnings& warnings_;
  std::string remedy_;
  std::vector<Slot*> expected_;
  std::vector<Slot*> expected_without_backward_;
  bool followed_a_step_ = false;
  bool checked_modules_ = false;
  bool told_of_gradients_ = false;
};

}  // namespace tensortap::detail
