// NVRTC has no standard library, so this file replaces each standard header. It defines what the
// kernels use, and empty types for what their headers use only on the host.

#ifndef TENSORTAP_STANDARD_LIBRARY
#define TENSORTAP_STANDARD_LIBRARY

#define HUGE_VAL __longlong_as_double(0x7ff0000000000000LL)

namespace std {

using size_t = unsigned long;
using uintptr_t = unsigned long;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
enum class byte : unsigned char {};

template <bool condition, typename Then, typename Else>
struct conditional {
  using type = Then;
};
template <typename Then, typename Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool condition, typename Then, typename Else>
using conditional_t = typename conditional<condition, Then, Else>::type;

template <typename T>
struct numeric_limits {
  static T infinity() { return HUGE_VAL; }
};

template <typename T>
class span {};
template <typename T>
class vector {};
class string_view {};

}  // namespace std

#endif
