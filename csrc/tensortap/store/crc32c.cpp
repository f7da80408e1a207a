#include "tensortap/store/crc32c.h"

#include <array>
#include <bit>
#include <cstring>

#ifdef __x86_64__
#include <nmmintrin.h>
#endif

namespace tensortap::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

using Table = std::array<std::uint32_t, 256>;

constexpr std::uint32_t next_bit(std::uint32_t state) {
  return state >> 1 ^ ((state & 1) != 0 ? 0x82F63B78U : 0);
}

// tables[k][b] is the state after byte b and k zero bytes.
constexpr auto tables = [] {
  std::array<Table, 8> result{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t state = byte;
    for (auto& table : result) {
      for (int bit = 0; bit < 8; ++bit) state = next_bit(state);
      table[byte] = state;
    }
  }
  return result;
}();

std::uint64_t load_word(const char* at) {
  std::uint64_t word = 0;
  std::memcpy(&word, at, sizeof word);
  return word;
}

#ifdef __x86_64__
// The CRC instruction has a latency of three cycles, so three parts of the input (lanes) are
// processed at once.
constexpr std::size_t lane_bytes = 1024;

// Returns the state after one lane of zero bytes. This function is linear, so it can be looked up
// for each byte of the state separately.
std::uint32_t skip_lane(std::uint64_t state) {
  static const auto skips = [] {
    std::array<Table, 4> result{};
    for (std::size_t bit = 0; bit < 32; ++bit) {
      std::uint32_t image = 1U << bit;
      for (std::size_t i = 0; i < lane_bytes; ++i) image = image >> 8 ^ tables[0][image & 0xFF];
      for (std::size_t byte = 0; byte < 256; ++byte) {
        if ((byte >> bit % 8 & 1) != 0) result[bit / 8][byte] ^= image;
      }
    }
    return result;
  }();
  return skips[0][state & 0xFF] ^ skips[1][state >> 8 & 0xFF] ^ skips[2][state >> 16 & 0xFF] ^
         skips[3][state >> 24 & 0xFF];
}

__attribute__((target("sse4.2"))) std::uint32_t hardware_crc32c(std::string_view bytes,
                                                                std::uint32_t before) {
  std::uint64_t state = ~before;
  for (; bytes.size() >= 3 * lane_bytes; bytes.remove_prefix(3 * lane_bytes)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (const char* at = bytes.data(); at < bytes.data() + lane_bytes; at += 8) {
      state = _mm_crc32_u64(state, load_word(at));
      second = _mm_crc32_u64(second, load_word(at + lane_bytes));
      third = _mm_crc32_u64(third, load_word(at + 2 * lane_bytes));
    }
    state = skip_lane(skip_lane(state) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    state = _mm_crc32_u64(state, load_word(&bytes.front()));
  }
  auto tail = static_cast<std::uint32_t>(state);
  for (const unsigned char byte : bytes) tail = _mm_crc32_u8(tail, byte);
  return ~tail;
}
#endif

}  // namespace

std::uint32_t portable_crc32c(std::string_view bytes, std::uint32_t before) {
  std::uint32_t state = ~before;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const std::uint64_t word = load_word(&bytes.front()) ^ state;
    state = 0;
    for (std::size_t i = 0; i < 8; ++i) state ^= tables[7 - i][word >> 8 * i & 0xFF];
  }
  for (const unsigned char byte : bytes) state = state >> 8 ^ tables[0][(state ^ byte) & 0xFF];
  return ~state;
}

std::uint32_t crc32c(std::string_view bytes, std::uint32_t before) {
#ifdef __x86_64__
  static const bool hardware = __builtin_cpu_supports("sse4.2");
  if (hardware) return hardware_crc32c(bytes, before);
#endif
  return portable_crc32c(bytes, before);
}

}  // namespace tensortap::detail
