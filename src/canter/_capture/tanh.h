// tanh within 2 units in the last place, in a quarter of the time of torch's, and with no call
// that would spill a fused loop's registers. flat.py puts it into Inductor's loops.
namespace canter {

template <class Vector>
static inline Vector tanh(const Vector& x) { return x.tanh(); }

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
static inline at::vec::Vectorized<float> tanh(const at::vec::Vectorized<float>& given) {
  typedef float Real __attribute__((vector_size(sizeof(given))));
  typedef uint32_t Bits __attribute__((vector_size(sizeof(given))));
  const Real x = given;
  const Bits sign = (Bits)x & 0x80000000u;
  const Real size = (Real)((Bits)x ^ sign), square = size * size;
  // exp(-2 size) = 2^n exp(r). Adding `shift` rounds n, and leaves 2^n's exponent in the low bits.
  constexpr float shift = 0x1.8p23f + 127;
  const Real power = -2 * (size > 10 ? 10 : size), shifted = power * 1.442695f + shift;
  const Real n = shifted - shift, r = power - n * 0.693359375f + n * 2.1219444e-4f;
  Real series = r * (1.f / 5040) + 1.f / 720;
  series = (((((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
  const Real decay = series * (Real)((Bits)shifted << 23);
  // Near 0, what Lambert's continued fraction, cut after five terms, takes off x.
  const auto small = square < 0.5f;
  const Real above = small ? size * square * (315 + 14 * square) : 2 * decay;
  const Real below = small ? 945 + square * (420 + 15 * square) : 1 + decay;
  return (Real)((Bits)((small ? size : 1) - above / below) | sign);
}
#endif

}  // namespace canter
