#pragma once

// Catch2 2 or 3, whichever the system has.

#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <string>

using Catch::Matchers::WithinAbs;  // NOLINT(misc-unused-using-decls)
using Catch::Matchers::WithinRel;  // NOLINT(misc-unused-using-decls)

/// Matches a message that holds `part`.
inline auto mentions(const std::string& part) {
#if __has_include(<catch2/catch_test_macros.hpp>)
  return Catch::Matchers::ContainsSubstring(part);
#else
  return Catch::Matchers::Contains(part);
#endif
}
