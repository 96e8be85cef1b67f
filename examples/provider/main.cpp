// Runs a GEMM and a paged attention from a bundle, and checks both in double precision.
//
//     provider BUNDLE [--device N] [--compile]

#include <algorithm>
#include <bit>
#include <cmath>
#include <iostream>
#include <numeric>
#include <random>

#include "provider.hpp"

using namespace provider;

namespace {

using Bf16 = uint16_t;

double wide(Bf16 bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

std::mt19937 random_bits(0);

std::vector<Bf16> normal(size_t count) {
  std::normal_distribution<float> draw;
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = std::bit_cast<uint32_t>(draw(random_bits)) >> 16;
  return values;
}

double dot(const Bf16* a, const Bf16* b, int count) {
  const auto product = [](Bf16 x, Bf16 y) { return wide(x) * wide(y); };
  return std::inner_product(a, a + count, b, 0.0, std::plus(), product);
}

// To within two roundings of the largest value.
bool report(const std::string& kernel, const std::vector<Bf16>& got,
            const std::vector<double>& want) {
  double largest = 0;
  for (const double value : want) largest = std::max(largest, std::abs(value));
  const auto is_near = [&](Bf16 x, double y) { return std::abs(wide(x) - y) <= largest / 128; };
  const bool is_right = std::ranges::equal(got, want, is_near);
  std::cout << (is_right ? "right: " : "WRONG: ") << kernel << "\n";
  return is_right;
}

// The default layout has the rows of A, and the columns of B, along K.
bool gemm(const Provider& kernels, void* stream) {
  constexpr int m = 24, n = 200, k = 2048;
  const std::vector<Bf16> a = normal(m * k), b = normal(n * k);
  const DeviceArray on_a(a), on_b(b), c(normal(m * n));
  const std::string id =
      kernels.run("gemm", {{"M", m}, {"N", n}, {"K", k}, {"dtype", "bf16"}},
                  {{"a", on_a.data()}, {"b", on_b.data()}, {"c", c.data()}}, stream);
  std::vector<double> want;
  for (int at = 0; at < m * n; ++at) want.push_back(dot(&a[at / n * k], &b[at % n * k], k));
  return report(id, c.read(), want);
}

// One new token for each sequence, over a cache of shuffled pages.
bool paged_attention(const Provider& kernels, void* stream) {
  constexpr int batch = 2, heads = 32, kv_heads = 8, d = 128, page = 16, pages = 40;
  const std::vector<int32_t> lengths{page * pages - 3, 70}, starts{0, 1, 2};
  std::vector<int32_t> table(batch * pages);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, random_bits);
  const size_t cache = table.size() * page * kv_heads * d;
  const std::vector<Bf16> q = normal(batch * heads * d), k = normal(cache), v = normal(cache);

  const DeviceArray on_q(q), on_k(k), on_v(v), out(normal(q.size()));
  const DeviceArray on_table(table), on_lengths(lengths), on_starts(starts);
  // clang-format off
  const std::string id = kernels.run(
      "attention",
      {{"batch", batch}, {"nhead_q", heads}, {"nhead_k", kv_heads}, {"hdim_q", d},
       {"seqlen_q", 1}, {"seqlen_k", page * pages}, {"dtype", "bf16"}, {"page_size", page},
       {"inputs", "block_table,cu_seqlens_q,seqused_k"}},
      {{"q", on_q.data()}, {"k", on_k.data()}, {"v", on_v.data()}, {"out", out.data()},
       {"block_table", on_table.data()}, {"cu_seqlens_q", on_starts.data()},
       {"seqused_k", on_lengths.data()}},
      stream);
  // clang-format on

  std::vector<double> want(q.size());
  for (int row = 0; row < batch * heads; ++row) {
    const int sequence = row / heads, kv_head = row % heads / (heads / kv_heads);
    double total = 0;
    for (int j = 0; j < lengths[sequence]; ++j) {
      const int at =
          ((table[sequence * pages + j / page] * page + j % page) * kv_heads + kv_head) * d;
      const double weight = std::exp(dot(&q[row * d], &k[at], d) / std::sqrt(d));
      for (int i = 0; i < d; ++i) want[row * d + i] += weight * wide(v[at + i]);
      total += weight;
    }
    for (int i = 0; i < d; ++i) want[row * d + i] /= total;
  }
  return report(id, out.read(), want);
}

}  // namespace

int main(int count, char** arguments) try {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const auto usage = std::runtime_error("usage: provider BUNDLE [--device N] [--compile]");
  if (words.empty()) throw usage;
  uint32_t flags = 0;
  for (size_t at = 1; at < words.size(); ++at) {
    if (words[at] == "--compile") {
      flags |= ROCKE_OPEN_COMPILE;
    } else if (words[at] == "--device" && at + 1 < words.size()) {
      require_hip(hip("hipSetDevice", std::stoi(words[++at])));
    } else {
      throw usage;
    }
  }

  const Provider kernels(words[0].c_str(), nullptr, flags);
  if (!kernels.warning().empty()) std::cerr << "warning: " << kernels.warning() << "\n";
  void* stream;
  require_hip(hip("hipStreamCreate", &stream));
  const int wrong = !gemm(kernels, stream) + !paged_attention(kernels, stream);
  require_hip(hip("hipStreamDestroy", stream));
  return wrong;
} catch (const std::exception& error) {
  std::cerr << "provider: " << error.what() << "\n";
  return 3;
}
