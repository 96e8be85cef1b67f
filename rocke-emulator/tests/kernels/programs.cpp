// Small kernels that use what straight-line arithmetic does not: divergence, calls, private and
// shared memory, constants, hidden arguments, atomics and the exchange of values between lanes.

#define KERNEL extern "C" [[clang::amdgpu_kernel]] void
#define SHARED [[clang::loader_uninitialized]] static __attribute__((address_space(3)))

static unsigned item() { return __builtin_amdgcn_workitem_id_x(); }

static unsigned global_item() {
  return __builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + item();
}

static void synchronise() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

KERNEL collatz(const unsigned* starts, unsigned* steps) {
  unsigned count = 0;
  for (unsigned long n = starts[global_item()]; n != 1; ++count) n = n % 2 ? 3 * n + 1 : n / 2;
  steps[global_item()] = count;
}

[[gnu::noinline]] static int fibonacci(int n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

KERNEL recurse(int* values) { values[item()] = fibonacci(values[item()]); }

KERNEL sort_rows(short* rows) {
  short* row = rows + 40 * item();
  short sorted[40];
  for (int i = 0; i < 40; ++i) {
    int at = i;
    for (; at > 0 && sorted[at - 1] > row[i]; --at) sorted[at] = sorted[at - 1];
    sorted[at] = row[i];
  }
  for (int i = 0; i < 40; ++i) row[i] = sorted[i];
}

KERNEL index_registers(const float* in, float* out, int index) {
  using Wide = float __attribute__((ext_vector_type(32)));
  Wide values;
  for (int i = 0; i < 32; ++i) values[i] = in[64 * i + item()];
  values[index] = values[index + 1] * 2;
  for (int i = 0; i < 32; ++i) out[64 * i + item()] = values[i];
}

// The table of pointers needs relocating when the object is loaded.
static const int kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19},
                 kSquares[] = {0, 1, 4, 9, 16, 25, 36, 49};
const int* tables[] = {kPrimes, kSquares};

KERNEL look_up(int* out) { out[item()] = tables[item() / 8][item() % 8]; }

KERNEL coordinates(unsigned* out) {
  const unsigned x = global_item();
  const unsigned y = __builtin_amdgcn_workgroup_id_y() * __builtin_amdgcn_workgroup_size_y() +
                     __builtin_amdgcn_workitem_id_y();
  const unsigned z = __builtin_amdgcn_workgroup_id_z() * __builtin_amdgcn_workgroup_size_z() +
                     __builtin_amdgcn_workitem_id_z();
  out[(z * __builtin_amdgcn_grid_size_y() + y) * __builtin_amdgcn_grid_size_x() + x] =
      z << 16 | y << 8 | x;
}

KERNEL histogram(const unsigned char* bytes, unsigned* counts, long* highest, double* total) {
  SHARED unsigned bins[256];
  bins[item()] = 0;
  synchronise();
  const unsigned char byte = bytes[global_item()];
  __atomic_fetch_add(&bins[byte], 1, __ATOMIC_RELAXED);
  synchronise();
  __atomic_fetch_add(&counts[item()], bins[item()], __ATOMIC_RELAXED);
  __atomic_fetch_max(highest, byte - 1000l, __ATOMIC_RELAXED);
  __atomic_fetch_add(total, byte, __ATOMIC_RELAXED);
}

// One generic pointer that leads to LDS, scratch or global memory, according to the lane.
KERNEL generic_pointers(int* values) {
  SHARED int shared[64];
  int local = 2000 + item();
  shared[item()] = 1000 + item();
  int* volatile places[] = {(int*)&shared[item()], &local, &values[item()]};
  int* place = places[item() % 3];
  *place += 1;
  values[item()] = *place;
}

KERNEL transpose(const unsigned short* in, unsigned short* out) {
  SHARED unsigned short tile[32][33];
  for (unsigned i = item(); i < 1024; i += 256) tile[i / 32][i % 32] = in[i];
  synchronise();
  for (unsigned i = item(); i < 1024; i += 256) out[i] = tile[i % 32][i / 32];
}

// Each workgroup waits for the next one, which starts after it.
KERNEL relay(unsigned* flags) {
  const unsigned group = __builtin_amdgcn_workgroup_id_x();
  unsigned value;
  while (!(value = __atomic_load_n(&flags[group + 1], __ATOMIC_ACQUIRE)))
    __builtin_amdgcn_s_sleep(1);
  __atomic_store_n(&flags[group], value + 1, __ATOMIC_RELEASE);
}

// LLVM turns an atomic at one address into a scan across the wave, and one lane's atomic.
KERNEL reserve(const unsigned* sizes, unsigned* starts, unsigned* end) {
  if (item() % 5) starts[item()] = __atomic_fetch_add(end, sizes[item()], __ATOMIC_RELAXED);
}

// The LDS has no 16-bit atomics, so LLVM makes a plain read and a compare-and-swap loop of each.
KERNEL count_in_halves(const unsigned char* bytes, unsigned short* counts) {
  SHARED unsigned short bins[256];
  bins[item()] = 0;
  synchronise();
  __atomic_fetch_add(&bins[bytes[item()]], 1, __ATOMIC_RELAXED);
  synchronise();
  counts[item()] = bins[item()];
}

KERNEL index_scalars(const unsigned* __restrict in, unsigned* __restrict out, int index) {
  using Wide = unsigned __attribute__((ext_vector_type(32)));
  Wide values = *reinterpret_cast<const Wide*>(in) * 3;
  values[index] = values[index + 1] + 1;
  *reinterpret_cast<Wide*>(out) = values;
}
