#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "tensortap/torch/journal.h"

namespace tensortap::detail {

/// Measures many tensors in a row, so that those on a GPU share their launches.
class MeasureGroup {
 public:
  explicit MeasureGroup(Journal& journal) : journal_(journal) {}

  /// `done` gets the measurement at once, or at the latest in `finish`.
  template <typename Done>
  void add(Slot& slot, const at::Tensor& whole, const Demand& demand, Done done) {
    // A raw value goes alone, so that the writer's queue can hold back the next.
    if (whole.is_cpu() || demand.raw || !demand.request ||
        !has_elements(journal_.ranks().local(whole))) {
      return done(journal_.measure(slot, whole, demand));
    }
    Waiting& waiting = waiting_[demand.request];
    waiting.tensors.push_back(journal_.ranks().place(slot, whole));
    waiting.callbacks.emplace_back(std::move(done));
  }

  void finish() {
    for (const auto& [request, waiting] : std::exchange(waiting_, {})) {
      auto measurements = journal_.measure(waiting.tensors, request);
      for (std::size_t i = 0; i < measurements.size(); ++i) {
        waiting.callbacks[i](std::move(measurements[i]));
      }
    }
  }

 private:
  struct Waiting {
    std::vector<at::Tensor> tensors;
    std::vector<std::function<void(Measurement)>> callbacks;
  };

  Journal& journal_;
  std::map<std::shared_ptr<const Request>, Waiting> waiting_;
};

}  // namespace tensortap::detail
