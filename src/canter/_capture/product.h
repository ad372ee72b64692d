// float32 matrix products for AVX-512, after Goto and van de Geijn (2008): a panel of b is copied
// into the cache in the order of use, and a tile of sums stays in registers.
// This text is compiled into each graph that needs it. See product.py.
extern "C++" {
#pragma GCC push_options
#pragma GCC optimize("O2", "fp-contract=fast")
namespace canter {

constexpr int64_t LANES = 16, DEPTH = 256;  // floats in a vector; rows in a panel
typedef float Floats __attribute__((vector_size(64), aligned(4), may_alias));

struct Matrix {
  float* data;
  int64_t down, across;  // strides
  float* at(int64_t row, int64_t column) const { return data + row * down + column * across; }
};

// to[k][n] = b[k][n] for 16 rows of a b whose columns are contiguous. Four zips transpose a block.
static inline void turn(const float* from, int64_t across, float* to, int64_t width) {
  Floats x[16], y[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; i++) x[i] = *(const Floats*)(from + i * across);
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
#ifdef __clang__
#define CANTER_ZIP(...) __builtin_shufflevector(x[i], x[i + 8], __VA_ARGS__)
#else
      typedef int Places __attribute__((vector_size(64)));
#define CANTER_ZIP(...) __builtin_shuffle(x[i], x[i + 8], Places{__VA_ARGS__})
#endif
      y[2 * i] = CANTER_ZIP(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      y[2 * i + 1] = CANTER_ZIP(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) x[i] = y[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; i++) *(Floats*)(to + i * width) = x[i];
}

// Copies b[:depth, :columns] into rows of `width` floats, which end in zeros.
static void pack(Matrix b, int64_t depth, int64_t columns, float* panel, int64_t width) {
  for (int64_t n = 0; n < width; n += LANES) {
    int64_t k = 0, count = columns - n < LANES ? columns - n : LANES;
    if (count == LANES && b.across == 1)
      for (; k < depth; k++) *(Floats*)(panel + k * width + n) = *(const Floats*)b.at(k, n);
    if (count == LANES && b.down == 1)
      for (; k + LANES <= depth; k += LANES) turn(b.at(k, n), b.across, panel + k * width + n, width);
    for (int64_t row = k; row < depth; row++) *(Floats*)(panel + row * width + n) = Floats{};
    for (int64_t j = n; j < n + count; j++)
      for (int64_t row = k; row < depth; row++) panel[row * width + j] = *b.at(row, j);
  }
}

template <int ROWS, int VECTORS>
static inline void tile(Matrix a, const float* panel, Matrix c, int64_t depth, int64_t columns, bool add) {
  Floats sums[ROWS][VECTORS] = {};
  for (int64_t k = 0; k < depth; k++) {
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++)
        sums[i][j] += *a.at(i, k) * ((const Floats*)panel)[k * VECTORS + j];
  }
#pragma GCC unroll 16
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) {
      float* to = c.data + i * c.down + j * LANES;
      if (j < VECTORS - 1 || columns == VECTORS * LANES) {
        *(Floats*)to = add ? *(Floats*)to + sums[i][j] : sums[i][j];
      } else {
        Floats last = sums[i][j];
        for (int n = 0; n < columns - j * LANES; n++) to[n] = add ? to[n] + last[n] : last[n];
      }
    }
}

template <int ROWS, int VECTORS>
static void strip(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns, bool add) {
  alignas(64) float panel[DEPTH * VECTORS * LANES];
  pack(b, depth, columns, panel, VECTORS * LANES);
  auto from = [](Matrix x, int64_t row) { return Matrix{x.at(row, 0), x.down, x.across}; };
  int64_t m = 0;
  for (; m + ROWS <= rows; m += ROWS) tile<ROWS, VECTORS>(from(a, m), panel, from(c, m), depth, columns, add);
  for (; m + 2 <= rows; m += 2) tile<2, VECTORS>(from(a, m), panel, from(c, m), depth, columns, add);
  if (m < rows) tile<1, VECTORS>(from(a, m), panel, from(c, m), depth, columns, add);
}

// One strip of at most 64 columns of c = a b.
static void multiply(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t inner, int64_t columns) {
  auto run = columns > 48 ? strip<6, 4> : columns > 32 ? strip<8, 3> : columns > 16 ? strip<8, 2> : strip<8, 1>;
  for (int64_t k = 0; k < inner; k += DEPTH)
    run({a.at(0, k), a.down, a.across}, {b.at(k, 0), b.down, b.across}, c, rows,
        inner - k < DEPTH ? inner - k : DEPTH, columns, k > 0);
}

}  // namespace canter
#pragma GCC pop_options
}

// [count, rows, inner] times [count, inner, columns], with any strides.
AOTITorchError aoti_torch_cpu_product(AtenTensorHandle a, AtenTensorHandle b, int64_t threads, AtenTensorHandle* out) {
  int64_t *left, *right, *as, *bs;
  float *x, *y, *z;
  if (aoti_torch_get_sizes(a, &left) || aoti_torch_get_sizes(b, &right) ||
      aoti_torch_get_strides(a, &as) || aoti_torch_get_strides(b, &bs) ||
      aoti_torch_get_data_ptr(a, (void**)&x) || aoti_torch_get_data_ptr(b, (void**)&y))
    return AOTI_TORCH_FAILURE;
  const int64_t count = left[0], rows = left[1], inner = left[2], columns = right[2];
  const int64_t sizes[] = {count, rows, columns}, strides[] = {rows * columns, columns, 1};
  if (aoti_torch_empty_strided(3, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, out) ||
      aoti_torch_get_data_ptr(*out, (void**)&z))
    return AOTI_TORCH_FAILURE;
  const int64_t strips = (columns + 63) / 64;
  auto work = [&](int64_t job) {
    const int64_t i = job / strips, n = job % strips * 64;
    canter::multiply({x + i * as[0], as[1], as[2]}, {y + i * bs[0] + n * bs[2], bs[1], bs[2]},
                     {z + i * strides[0] + n, columns, 1}, rows, inner, columns - n < 64 ? columns - n : 64);
  };
  if (threads > 1 && count * strips > 1) {
#pragma omp parallel for num_threads(threads)
    for (int64_t job = 0; job < count * strips; job++) work(job);
  } else {
    for (int64_t job = 0; job < count * strips; job++) work(job);
  }
  return AOTI_TORCH_SUCCESS;
}
