#include "tensortap/store/source.h"

#include <algorithm>
#include <map>

namespace tensortap::detail {

std::vector<std::uint32_t> Source::blocks_of(std::uint32_t tensor) {
  const auto& blocks = index().blocks;
  std::vector<std::uint32_t> found;
  std::uint32_t block = 0;
  for (const auto offset : offsets(tensor)) {
    while (block < blocks.size() && blocks[block].end_offset <= offset) ++block;
    if (block == blocks.size()) break;
    if (found.empty() || found.back() != block) found.push_back(block);
  }
  return found;
}

bool Source::holds(std::uint32_t tensor, std::uint32_t block) {
  return offset_of(tensor, block).has_value();
}

std::optional<std::uint64_t> Source::offset_of(std::uint32_t tensor, std::uint32_t block) {
  const auto all = offsets(tensor);
  const auto& blocks = index().blocks;
  const auto offset = std::ranges::lower_bound(all, block == 0 ? 0 : blocks[block - 1].end_offset);
  if (offset == all.end() || *offset >= blocks[block].end_offset) return std::nullopt;
  return *offset;
}

std::vector<std::string> Source::reduction_names() const {
  std::vector<std::string> names;
  const auto& lists = index().reduction_lists;
  for (const auto& [id, list] : std::map(lists.begin(), lists.end())) {
    for (const auto& reduction : list.request->reductions()) names.push_back(reduction.name);
  }
  return names;
}

}  // namespace tensortap::detail
