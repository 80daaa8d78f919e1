// FFT butterflies for both back ends: Real is a float in CUDA and a SIMD vector on the CPU.
// NVRTC compiles this file too, so it includes no standard header.
#pragma once

#ifdef __CUDACC__
#define S2F_INLINE __device__ __forceinline__
#define S2F_UNROLL _Pragma("unroll")
#else
#define S2F_INLINE inline __attribute__((always_inline))
#define S2F_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fft {

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <class Real>
S2F_INLINE Complex<Real> operator+(const Complex<Real>& a, const Complex<Real>& b) {
  return {a.re + b.re, a.im + b.im};
}

template <class Real>
S2F_INLINE Complex<Real> operator-(const Complex<Real>& a, const Complex<Real>& b) {
  return {a.re - b.re, a.im - b.im};
}

template <class Real, class Factor>
S2F_INLINE Complex<Real> scaled(const Complex<Real>& a, const Factor& factor) {
  return {a.re * factor, a.im * factor};
}

template <class Real>
S2F_INLINE Complex<Real> rotated(const Complex<Real>& a, const Complex<float>& by) {
  return {a.re * by.re - a.im * by.im, a.re * by.im + a.im * by.re};
}

// Swapping the parts before and after a forward transform makes it the inverse.
template <class Real>
S2F_INLINE Complex<Real> swapped(const Complex<Real>& a) {
  return {a.im, a.re};
}

// Two real signals a and b travel as z = a + ib. From Z[k] and Z[-k], these give 2A[k] and 2B[k].
template <class Real>
S2F_INLINE Complex<Real> first_of_pair(const Complex<Real>& z, const Complex<Real>& mirror) {
  return {z.re + mirror.re, z.im - mirror.im};
}

template <class Real>
S2F_INLINE Complex<Real> second_of_pair(const Complex<Real>& z, const Complex<Real>& mirror) {
  return {z.im + mirror.im, mirror.re - z.re};
}

// The way back: from A[k] and B[k], Z[k] and Z[-k].
template <class Real>
S2F_INLINE Complex<Real> paired(const Complex<Real>& a, const Complex<Real>& b) {
  return {a.re - b.im, a.im + b.re};
}

template <class Real>
S2F_INLINE Complex<Real> paired_mirror(const Complex<Real>& a, const Complex<Real>& b) {
  return {a.re + b.im, b.re - a.im};
}

// cos(2 pi k / 32) for 0 <= k <= 16.
S2F_INLINE float cosine32(int k) {
  const float quadrant[9] = {1.0f,         0.980785280f, 0.923879533f, 0.831469612f, 0.707106781f,
                             0.555570233f, 0.382683432f, 0.195090322f, 0.0f};
  return k <= 8 ? quadrant[k] : -quadrant[16 - k];
}

// A forward DFT of up to 32 values in registers, in natural order. Unrolling folds every twiddle.
template <int N, class Real>
S2F_INLINE void dft(Complex<Real>* values) {
  if constexpr (N > 1) {
    Complex<Real> even[N / 2], odd[N / 2];
    S2F_UNROLL
    for (int k = 0; k < N / 2; ++k) even[k] = values[2 * k], odd[k] = values[2 * k + 1];
    dft<N / 2>(even);
    dft<N / 2>(odd);
    S2F_UNROLL
    for (int k = 0; k < N / 2; ++k) {
      const int angle = 32 / N * k;
      const Complex<float> twiddle = {cosine32(angle),
                                      -cosine32(angle < 8 ? 8 - angle : angle - 8)};
      const Complex<Real> turned = angle == 0   ? odd[k]
                                   : angle == 8 ? Complex<Real>{odd[k].im, -odd[k].re}
                                                : rotated(odd[k], twiddle);
      values[k] = even[k] + turned;
      values[k + N / 2] = even[k] - turned;
    }
  }
}

// A transform of length N is kSecond DFTs of length kFirst, twiddles, and kFirst of length kSecond.
template <int N>
struct Plan {
  static constexpr int kSecond = N <= 128 ? 8 : 16;
  static constexpr int kFirst = N / kSecond;
};

// Where frequency k, of either sign, lies along one axis of a centred (fftshifted) mask.
template <int N>
S2F_INLINE int centred(int k) {
  return (k + N / 2) & (N - 1);
}

// Planes are divided by their absolute sum, or by this, so that squares stay in float's range.
constexpr float kSmallestNorm = 1e-30f;

}  // namespace fft
