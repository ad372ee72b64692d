// float32 matrix products with their shapes known when they are compiled. flat.py chooses one.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace canter {

template <int64_t COUNT, int64_t ROWS, int64_t COLUMNS, int64_t APART, int64_t DOWN, int64_t ACROSS>
struct Stack {  // of matrices: three sizes, and their strides
  static constexpr int64_t count = COUNT, rows = ROWS, columns = COLUMNS;
  static constexpr int64_t apart = APART, down = DOWN, across = ACROSS;
};

struct Borrowed {  // a tensor over our memory
  AtenTensorHandle tensor = nullptr;
  template <class S>
  Borrowed(S, const float* data) {
    const int64_t sizes[] = {S::count, S::rows, S::columns}, strides[] = {S::apart, S::down, S::across};
    const int skip = S::count == 1;
    aoti_torch_create_tensor_from_blob((void*)data, 3 - skip, sizes + skip, strides + skip, 0,
                                       aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &tensor);
  }
  ~Borrowed() { aoti_torch_delete_tensor_object(tensor); }
};

template <class A, class B, class C>
static void by_torch(const float* a, const float* b, float* c) {
  Borrowed x(A(), a), y(B(), b), z(C(), c);
  if (!x.tensor || !y.tensor || !z.tensor ||
      (A::count == 1 ? aoti_torch_cpu_mm_out : aoti_torch_cpu_bmm_out)(z.tensor, x.tensor, y.tensor))
    throw std::runtime_error("a matrix product failed");
}

// For AVX-512, after Goto and van de Geijn (2008): a panel of b is copied into the cache in the
// order of use, and a tile of sums stays in registers. torch's BLAS spends microseconds on each
// call, and leaves AVX-512 unused on AMD's CPUs.
#ifdef __AVX512F__
constexpr int64_t LANES = 16, PANEL = 8192;  // floats in a vector, and in a panel
typedef __m512 Floats;

static inline __mmask16 first(int64_t count) { return count >= LANES ? 0xFFFF : (1 << count) - 1; }

// to[k][n] = from[n][k] for `columns` x `depth` floats, and zeros around. Four zips transpose a block.
static inline void turn(const float* from, int64_t across, int64_t columns, int64_t depth, float* to, int64_t width) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  Floats x[16], y[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; i++) x[i] = i < columns ? _mm512_maskz_loadu_ps(first(depth), from + i * across) : Floats{};
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      y[2 * i] = _mm512_permutex2var_ps(x[i], low, x[i + 8]);
      y[2 * i + 1] = _mm512_permutex2var_ps(x[i], high, x[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) x[i] = y[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; i++) _mm512_store_ps(to + i * width, x[i]);
}

// Copies b[:depth, :columns] into rows of `width` floats, which end in zeros.
[[gnu::noinline]] static void pack(const float* b, int64_t down, int64_t across, int64_t depth, int64_t columns,
                                   float* panel, int64_t width) {
  if (across == 1) {
    for (int64_t k = 0; k < depth; k++)
      for (int64_t n = 0; n < width; n += LANES)
        _mm512_store_ps(panel + k * width + n, _mm512_maskz_loadu_ps(first(columns - n), b + k * down + n));
  } else if (down == 1) {
    for (int64_t n = 0; n < width; n += LANES)
      for (int64_t k = 0; k < depth; k += LANES)
        turn(b + n * across + k, across, columns - n, depth - k, panel + k * width + n, width);
  } else {
    for (int64_t k = 0; k < depth; k++)
      for (int64_t n = 0; n < width; n++) panel[k * width + n] = n < columns ? b[k * down + n * across] : 0;
  }
}

// The part of b for the following panel. Weights have often left the cache, or are in another
// core's, so it is fetched a line at a time while the present panel is in use.
struct Ahead {
  const float* run = nullptr;
  int64_t runs = 0, apart = 0, length = 0, at = 0;
  void fetch() {
    __builtin_prefetch(run + at, 0, 2);
    if ((at += LANES) >= length) at = 0, run += apart, runs--;
  }
};

template <int ROWS, int VECTORS, int64_t DOWN, int64_t ACROSS>
[[gnu::noinline]] static void tiles(const float* a, const float* panel, float* c, int64_t c_down, int64_t count,
                                    int64_t depth, __mmask16 last, bool add, Ahead ahead) {
  for (; count > 0; count--, a += ROWS * DOWN, c += ROWS * c_down) {
    Floats sums[ROWS][VECTORS] = {};
#pragma GCC unroll 1
    for (int64_t k = 0; k < depth; k++) {
      if (ahead.runs && k % 2) ahead.fetch();
#pragma GCC unroll 16
      for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; j++)
          sums[i][j] += a[i * DOWN + k * ACROSS] * ((const Floats*)panel)[k * VECTORS + j];
    }
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++) {
        float* to = c + i * c_down + j * LANES;
        const __mmask16 mask = j < VECTORS - 1 ? 0xFFFF : last;
        _mm512_mask_storeu_ps(to, mask, add ? _mm512_maskz_loadu_ps(mask, to) + sums[i][j] : sums[i][j]);
      }
  }
}

// `COLUMNS` columns of c = a b, at most 64.
template <class A, class B, int64_t COLUMNS>
static void strip(const float* a, const float* b, float* c, int64_t rows, bool more) {
  constexpr int VECTORS = (COLUMNS + LANES - 1) / LANES, ROWS = VECTORS == 4 ? 6 : 8;
  constexpr int64_t DEPTH = PANEL / (VECTORS * LANES) / LANES * LANES;
  alignas(64) float panel[PANEL];
  const __mmask16 last = first(COLUMNS - (VECTORS - 1) * LANES);
  for (int64_t k = 0; k < A::columns; k += DEPTH) {
    const int64_t depth = std::min(DEPTH, A::columns - k);
    pack(b + k * B::down, B::down, B::across, depth, COLUMNS, panel, VECTORS * LANES);
    Ahead ahead;
    if (B::rows * B::columns > 2 * PANEL && (more || k + DEPTH < A::columns)) {
      const float* next = k + DEPTH < A::columns ? b + (k + DEPTH) * B::down : b + COLUMNS * B::across;
      ahead = B::across == 1 ? Ahead{next, depth, B::down, COLUMNS} : Ahead{next, COLUMNS, B::across, depth};
    }
    int64_t m = 0;
    auto cover = [&](auto kernel, int64_t size) {
      kernel(a + m * A::down + k * A::across, panel, c + m * B::columns, B::columns, (rows - m) / size, depth, last, k,
             m ? Ahead() : ahead);
      m += (rows - m) / size * size;
    };
    if constexpr (A::rows >= ROWS) cover(tiles<ROWS, VECTORS, A::down, A::across>, ROWS);
    if constexpr (A::rows >= 2) cover(tiles<2, VECTORS, A::down, A::across>, 2);
    if constexpr (A::rows % 2) cover(tiles<1, VECTORS, A::down, A::across>, 1);
  }
}

// With few rows or columns a panel would not pay, or be mostly zeros. Each sum is then a dot product.
template <class A, class B>
static void dots(const float* a, const float* b, float* c, int64_t rows) {
  for (int64_t m = 0; m < rows; m++)
    for (int64_t n = 0; n < B::columns; n++) {
      Floats sum = {};
      for (int64_t k = 0; k < A::columns; k += LANES) {
        const __mmask16 mask = first(A::columns - k);
        sum += _mm512_maskz_loadu_ps(mask, a + m * A::down + k) * _mm512_maskz_loadu_ps(mask, b + n * B::across + k);
      }
      c[m * B::columns + n] = _mm512_reduce_add_ps(sum);
    }
}

// Threads share the rows, as they do in Inductor's loops, so that data stays in its core's cache.
// A sum's order does not depend on their number.
template <class A, class B, class C, int THREADS>
static void product(const float* a, const float* b, float* c) {
  constexpr int64_t SHARE = (A::rows + 2 * THREADS - 1) / (2 * THREADS) * 2, WHOLE = B::columns / 64 * 64;
  auto work = [&](int64_t top) {
    const int64_t rows = std::min(SHARE, A::rows - top);
    for (int64_t i = 0; i < A::count; i++) {
      const float *x = a + i * A::apart + top * A::down, *y = b + i * B::apart;
      float* z = c + i * C::apart + top * B::columns;
      if constexpr (A::across == 1 && B::down == 1 && A::columns >= LANES && (A::rows <= 2 || B::columns <= 4)) {
        dots<A, B>(x, y, z, rows);
      } else {
        if constexpr (WHOLE > 0)
          for (int64_t n = 0; n < WHOLE; n += 64) strip<A, B, 64>(x, y + n * B::across, z + n, rows, n + 64 < B::columns);
        if constexpr (WHOLE < B::columns)
          strip<A, B, B::columns - WHOLE>(x, y + WHOLE * B::across, z + WHOLE, rows, false);
      }
    }
  };
  if constexpr (THREADS == 1) {
    work(0);
  } else {
#pragma omp parallel for num_threads(THREADS)
    for (int64_t top = 0; top < A::rows; top += SHARE) work(top);
  }
}
#else
template <class A, class B, class C, int THREADS>
static void product(const float* a, const float* b, float* c) { by_torch<A, B, C>(a, b, c); }
#endif

}  // namespace canter
