#include "support/sha256.hpp"

#include <array>
#include <bit>
#include <cstdint>

#include "support/text.hpp"

namespace rocke {
namespace {

// The first 32 bits of the fractions of the square or cube roots of the first primes.
template <size_t count>
constexpr std::array<uint32_t, count> root_fractions(int degree) {
  std::array<uint32_t, count> fractions{};
  int prime = 1;
  for (uint32_t& fraction : fractions) {
    for (int divisor = 0; divisor != prime;) {
      for (++prime, divisor = 2; prime % divisor;) ++divisor;
    }
    Int root = 0;
    for (int bit = 35; bit >= 0; --bit) {
      const Int guess = root | Int{1} << bit;
      if (guess * guess * (degree == 3 ? guess : 1) <= Int{prime} << 32 * degree) root = guess;
    }
    fraction = static_cast<uint32_t>(root);
  }
  return fractions;
}

using State = std::array<uint32_t, 8>;
constexpr size_t kBlock = 64;

void compress(State& state, const char* block) {
  using std::rotr;
  static constexpr auto kRounds = root_fractions<64>(3);
  std::array<uint32_t, 64> w{};
  for (size_t i = 0; i < kBlock; ++i) w[i / 4] = w[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t t = 16; t < 64; ++t) {
    const uint32_t x = w[t - 15], y = w[t - 2];
    w[t] = w[t - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + w[t - 7] +
           (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  auto [a, b, c, d, e, f, g, h] = state;
  for (size_t t = 0; t < 64; ++t) {
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[t] + w[t];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const State added{a, b, c, d, e, f, g, h};
  for (size_t i = 0; i < state.size(); ++i) state[i] += added[i];
}

}  // namespace

std::string sha256(std::string_view data) {
  static constexpr State kStart = root_fractions<8>(2);
  State state = kStart;
  const uint64_t bits = data.size() * 8;
  for (; data.size() >= kBlock; data.remove_prefix(kBlock)) compress(state, data.data());
  std::string tail = cat(data, "\x80");
  while (tail.size() % kBlock != kBlock - 8) tail += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) tail += static_cast<char>(bits >> shift);
  for (size_t at = 0; at < tail.size(); at += kBlock) compress(state, tail.data() + at);
  return join(state, [](uint32_t word) { return hexadecimal(word, 8); }, "");
}

}  // namespace rocke
