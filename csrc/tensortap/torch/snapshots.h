#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensortap/recorder/incidents.h"
#include "tensortap/recorder/manifest.h"
#include "tensortap/torch/kept_calls.h"
#include "tensortap/torch/model_state.h"

namespace tensortap::detail {

/// The most that one snapshot may take. It must also fit in `max_bytes`, and in a bucket's spool.
std::int64_t snapshot_limit(const Setup& setup);

/// Saves an incident's step for a replay: the kept calls, the weights, and a Manifest of both.
class Snapshots {
 public:
  Snapshots(const Setup& setup, Catalog& catalog, RunSink& run, Observer& observer,
            const ModelState& model, KeptCalls& calls)
      : setup_(setup),
        catalog_(catalog),
        run_(run),
        observer_(observer),
        model_(model),
        calls_(calls) {}

  /// Whether another incident would get a snapshot, so that calls must be kept.
  bool is_on() const {
    return setup_.options.snapshot && run_.is_writing() && count_ < setup_.options.max_snapshots;
  }
  bool has(const Step& step) const { return step_ == step; }
  /// Decides whether the incident gets a snapshot, and returns a sentence that tells the user. If
  /// `is_on`, the view must have the parameters, the buffers and the training flags.
  std::string prepare(const Incident& incident, const Program& program, const ProgramView& view);
  /// Saves the snapshot that was just prepared, if there is one. Returns whether there was.
  bool write(const ProgramView& view);
  /// An incident may come before its step's backward pass. Call this after each pass, to add what
  /// is new. Returns whether there was anything.
  bool write_new_calls();

 private:
  enum class Weights : std::uint8_t { all, trained, none };

  bool saves(const ProgramView::StateTensor& state) const;
  std::int64_t bytes_of_state(const ProgramView& view) const;
  void describe_models(const Program& program, const ProgramView& view);
  std::string name_of_state(const at::Tensor& tensor) const;
  bool write_calls(KeptStep& step);
  void save(const std::string& name, const at::Tensor& tensor);

  const Setup& setup_;
  Catalog& catalog_;
  RunSink& run_;
  Observer& observer_;
  const ModelState& model_;
  KeptCalls& calls_;
  std::int64_t count_ = 0;

  // The latest snapshot.
  std::optional<Step> step_;
  Manifest manifest_;
  Weights weights_ = Weights::all;
  bool awaits_writing_ = false;
};

}  // namespace tensortap::detail
