// Expressions that are compiled both for the GPU and for the host, whose answers must agree.
//
// Each is a function of three operands of one type, and is built twice for the GPU: with operands
// that differ between lanes, and with uniform ones, which the compiler gives to the scalar unit.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f16 = _Float16;
using f32 = float;
using f64 = double;

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using u8x4 = Vector<u8, 4>;
using u16x2 = Vector<u16, 2>;
using i16x2 = Vector<i16, 2>;
using f16x2 = Vector<f16, 2>;
using f32x2 = Vector<f32, 2>;

#define MIN __builtin_elementwise_min
#define MAX __builtin_elementwise_max
#define AS(type, value) __builtin_bit_cast(type, value)

// Writes its results down a column of `out`, which has `count` columns.
template <class T>
struct Column {
  T* out;
  u32 count;
  template <class... Values>
  void operator()(Values... values) {
    ((*out = T(values), out += count), ...);
  }
};

template <class T>
void integer(T a, T b, T c, Column<T>& put) {
  constexpr int kBits = 8 * sizeof(T);
  const int n = b & (kBits - 1);
  const T divisor = b == 0 || b == T(-1) ? T(3) : b;
  put(a + b, a - b, 5 - a, a * b, a * b + c, a + b + c, (a ^ b) + c, -a, a < 0 ? -a : a);
  put(a / divisor, a % divisor, a / 7, a % 1000, (a & 0xfff) / ((b & 0xff) | 1));
  put(a & b, a | b, a ^ b, ~a, a & ~b, a | ~b, ~(a & b), ~(a | b), ~(a ^ b), a | b | c);
  put((a & b) | c, (a & b) | (~a & c), (a & b) | (b & c) | (a & c), a ^ b ^ c);
  put(a << n, a >> n, (a << 3) + b, (a << 2) | b, (a + b) << 1, (a >> 3) & 15, T(a << 2) >> 5);
  put(MIN(a, b), MAX(a, b), MIN(MIN(a, b), c), MAX(MAX(a, b), c), MIN(MAX(a, T(3)), T(90)));
  put(a < b, a <= b, a == b, a != b, a > 100, a >= b ? c : a, a < b && b<c, a> b ? a - b : b - a);
  put(__builtin_elementwise_add_sat(a, b), __builtin_elementwise_sub_sat(a, b));
  put(__builtin_elementwise_bitreverse(a), __builtin_elementwise_popcount(a));
  put(a ? __builtin_clzll(a) : -1, a ? __builtin_ctzll(a) : -1, a ? __builtin_clz(u32(a) | 1) : 0);
  put(i8(a) * i8(b), u8(a >> 4) + u8(b), i16(a) * i16(b) + c, u16(a) * u32(u16(b)) + c);
  put(__int128(a) * b >> kBits, i64(i32(a)) * i32(b) + c, u64(u32(a)) * u32(b) + c);
  put(__builtin_bswap32(a), __builtin_rotateleft32(a, n), __builtin_clrsb(a));
  put(AS(u32, f32(a)), AS(u64, f64(a)) >> 29, AS(u16, f16(i16(a))), AS(u32, f32(u8(a >> 7))));
  T result;
  put(__builtin_add_overflow(a, b, &result), __builtin_sub_overflow(a, b, &result));
}

template <class T>
void packed_integer(T a, T b, T c, Column<T>& put) {
  put(a + b, a - b, a * b, a * b + c, a << (b & 7), a >> (b & 7), MIN(a, b), MAX(a, b), a + T(1));
  put(__builtin_elementwise_add_sat(a, b), __builtin_elementwise_sub_sat(a, b), a < b ? a : c);
  T mixed = a;
  mixed.xy = b.yx;
  put(mixed, mixed + c);
  mixed.x = c.y;
  put(mixed);
}

// Each operation on a half is rounded to a half, which C++ does only on a cast.
template <class T>
void common_real(T a, T b, T c, Column<T>& put) {
  put(a + b, a - b, a * b, -a * __builtin_elementwise_abs(b), a / b, a + T(1), a * T(2.5f),
      T(4) - a);
  put(T(a * b) + c, a < b ? a : c, a >= b ? b : c, a == b ? a : c, a != b ? -a : c);
  put(__builtin_elementwise_floor(a), __builtin_elementwise_ceil(a),
      __builtin_elementwise_trunc(a));
  put(__builtin_elementwise_rint(a), __builtin_elementwise_copysign(a, b),
      __builtin_elementwise_sqrt(a));
}

template <class T>
void real(T a, T b, T c, Column<T>& put) {
  common_real(a, b, c, put);
  // The sign of a zero that these return is not specified.
  const auto unsigned_zero = [](T x) { return x == 0 ? T(0) : x; };
  put(unsigned_zero(MIN(a, b)), unsigned_zero(MAX(MAX(a, b), c)),
      unsigned_zero(MIN(MAX(a, T(0)), T(1))));
  put(__builtin_isnan(a), __builtin_isinf(a), __builtin_isnormal(a), __builtin_issubnormal(a));
  put(__builtin_isunordered(a, b), !(a > b), __builtin_islessgreater(a, b));
  const T small = a > -30000 && a < 30000 ? a : T(7), positive = __builtin_elementwise_abs(small);
  put(i32(small), i64(small), i16(small), u32(positive), u64(positive), u16(positive));
  put(f16(f32(a)), f32(a), f64(a) * 3, __builtin_elementwise_round(a));
  if constexpr (sizeof(T) == 2) {
    put(f32(a) * f32(b) + f32(c), __builtin_fmaf(a, b, 0.25f));
  } else {
    int exponent = 0;
    put(__builtin_elementwise_fma(a, b, c), __builtin_elementwise_fma(a, T(1.3f), -c));
    put(__builtin_elementwise_fma(a, b, T(1.3f)), __builtin_ldexp(a, i32(small) % 200));
    put(__builtin_frexpf(small, &exponent));
    put(exponent);
  }
}

template <class T>
void packed_real(T a, T b, T c, Column<T>& put) {
  put(a.yx + b, a * b.xx, a - c.yy, T{a.x, b.y}, T{b.y, a.x} * c, a + T{1, 0}, a * T{0.5f, 3});
  common_real(a, b, c, put);
}

#ifdef __AMDGPU__
#define KERNEL(name, type, body, index)                                   \
  extern "C" [[clang::amdgpu_kernel]] __attribute__((flatten)) void name( \
      const type* __restrict in, type* __restrict out, u32 count) {       \
    const u32 i = index;                                                  \
    Column<type> put{out + i, count};                                     \
    body<type>(in[i], in[count + i], in[2 * count + i], put);             \
  }
#define CASE(type, body)                                                            \
  KERNEL(lanes_##type, type, body,                                                  \
         64 * __builtin_amdgcn_workgroup_id_x() + __builtin_amdgcn_workitem_id_x()) \
  KERNEL(uniform_##type, type, body, __builtin_amdgcn_workgroup_id_x())
#else
#define CASE(type, body)                                              \
  extern "C" void host_##type(const type* in, type* out, u32 count) { \
    for (u32 i = 0; i < count; ++i) {                                 \
      Column<type> put{out + i, count};                               \
      body<type>(in[i], in[count + i], in[2 * count + i], put);       \
    }                                                                 \
  }
#endif

CASE(u8, integer)
CASE(i8, integer)
CASE(u16, integer)
CASE(i16, integer)
CASE(u32, integer)
CASE(i32, integer)
CASE(u64, integer)
CASE(i64, integer)
CASE(u8x4, packed_integer)
CASE(u16x2, packed_integer)
CASE(i16x2, packed_integer)
CASE(f16, real)
CASE(f32, real)
CASE(f64, real)
CASE(f16x2, packed_real)
CASE(f32x2, packed_real)
