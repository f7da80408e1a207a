// Text that is not valid UTF-8, which Python cannot pass. tests/python/test_patterns.py compares
// patterns with Python's `re`.

#include "tensortap/base/text.h"

#include <string>

#include "catch.h"
#include "tensortap/base/pattern.h"

using namespace tensortap::detail;

TEST_CASE("is_utf8 accepts exactly what Python can decode") {
  CHECK(is_utf8({}));
  CHECK(is_utf8(std::string("a\0b", 3)));
  CHECK(is_utf8("größe 层 \xf4\x8f\xbf\xbf"));
  // A stray byte, a cut character, two overlong forms, a surrogate, and a code past U+10FFFF.
  for (const char* text :
       {"\x80", "a\xe5\xb1", "\xc0\xaf", "\xe0\x80\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    CAPTURE(printable(text));
    CHECK_FALSE(is_utf8(text));
  }
}

TEST_CASE("each invalid byte of a name counts as one character") {
  const std::string name = "\xff\xfe.größe\xe5\xb1";
  CHECK(Pattern("größe").matches(name));
  CHECK(Pattern(R"(^\W\W\.\w+..$)").matches(name));
  CHECK_FALSE(Pattern(R"((\w)\1)").matches(name));
  CHECK_FALSE(Pattern(R"(\s)").matches(name));
  CHECK(Pattern("^$").matches({}));
}

TEST_CASE("a pattern that is not UTF-8 is refused") {
  for (const char* text : {"a\xff", "\x80", "[\xe5", "\\\xff"}) {
    CHECK_THROWS_WITH(Pattern(text), mentions("bad regex"));
  }
}
