#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "tensortap/store/file_system.h"
#include "tensortap/store/smdebug/names.h"
#include "tensortap/store/source.h"

namespace tensortap::detail::smdebug {

/// A value that smdebug saved. Unlike a value of tensortap, it may be text, and it may lack a
/// shape. Its reductions are separate numbers, so they cannot be merged and no others follow from
/// them.
struct ImportedValue final : StoredValue {
  explicit ImportedValue(const StepEnd& step_end = {}) : StoredValue({}, step_end) {}

  bool has_value() const override { return raw || strings; }
  std::vector<std::string> reduction_names() const override;
  NamedNumbers saved_numbers() const override { return reductions; }
  std::optional<Number> saved_number(const Request& wanted) const override;
  /// If both a raw value and reductions were saved, the saved numbers replace the computed ones.
  NamedNumbers row_numbers() const override;
  std::string describe_contents() const override;
  std::vector<std::int64_t> saved_shape(const std::string& tensor,
                                        std::int64_t step) const override;
  void check_mergeable(const std::string& tensor) const override;

  NamedNumbers reductions;
  std::optional<std::vector<std::string>> strings;  ///< The elements, if the tensor holds text.
};

/// Reads the steps of one worker from smdebug's index and event files. The offsets that it gives
/// are positions in `values_`.
class Steps final : public Source {
 public:
  Steps(std::filesystem::path folder, std::shared_ptr<FileSystem> system, std::string worker);

  /// Adds the contents of one index file. Steps must be added in ascending order.
  void add(std::int64_t global_step, StepIndex step, const Collections& collections);

  const SegmentIndex& index() const override { return index_; }
  std::unique_ptr<StoredValue> read(std::uint32_t tensor, std::uint32_t block,
                                    Detail detail) override;
  std::vector<std::string> reduction_names() const override { return reduction_names_; }
  std::vector<std::uint32_t> tensors_in(std::size_t block) override;
  void release() override {}
  std::string file_name(const Step& step) const override;

 private:
  struct Record {
    std::string reduction;  // Empty for the value itself.
    Extent extent;
  };
  /// One tensor at one step.
  struct Value {
    std::uint32_t tensor = 0;
    std::vector<Record> records;
    std::optional<std::vector<std::int64_t>> shape;
  };

  bool read_records(const Value& value, const Step& step, ImportedValue& into) const;

  std::filesystem::path folder_;
  std::shared_ptr<FileSystem> system_;
  std::string worker_;
  std::vector<std::string> reduction_names_;
  SegmentIndex index_;
  std::unordered_map<std::string, std::uint32_t> ids_;
  std::vector<Value> values_;
};

}  // namespace tensortap::detail::smdebug
