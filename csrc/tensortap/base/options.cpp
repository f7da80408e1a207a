#include "tensortap/base/options.h"

#include "tensortap/base/text.h"

namespace tensortap {

bool WatchOption::parse_is_light(std::string_view depth) {
  if (depth != "light" && depth != "full") {
    detail::fail(Error::Kind::argument, R"(watch must be true, false, "light" or "full", not )",
                 detail::quote(depth), ".");
  }
  return depth == "light";
}

}  // namespace tensortap
