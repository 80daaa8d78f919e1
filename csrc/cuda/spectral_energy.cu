// Weighted spectral magnitude. A block owns one plane at a time, from pixels to sum, in one launch.
// It transforms pairs of columns as one complex signal, then the rows u <= N/2. What lies between
// stays in shared memory as far as that reaches, and otherwise in a plane of scratch that the block
// reuses, so it stays in L2. A team of 8 or 16 threads holds one transform in registers.
#include "../fft.h"

using Index = long long;
using Complex = fft::Complex<float>;

struct BFloat16 {
  unsigned short bits;
};
struct Float16 {
  unsigned short bits;
};

#ifdef __CUDACC__  // A build for the host supplies these itself.
extern __shared__ Complex dynamic_shared[];

S2F_INLINE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

S2F_INLINE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Unlike threadIdx.x, this is not hoisted out of a loop, where addresses made from it would spill.
S2F_INLINE unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
#endif

S2F_INLINE float widen(float value) { return value; }
S2F_INLINE float widen(BFloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
S2F_INLINE float widen(Float16 value) { return half_to_float(value.bits); }

S2F_INLINE void narrow(float value, float& target) { target = value; }
S2F_INLINE void narrow(float value, Float16& target) { target.bits = float_to_half(value); }
S2F_INLINE void narrow(float value, BFloat16& target) {
  const unsigned bits = __float_as_uint(value);
  target.bits = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

// Loads and stores a pair of pixels as one word; the compiler would split a struct.
template <class T>
union PixelPair {
  template <int Bytes, class = void>
  struct Word {
    using Type = unsigned;
  };
  template <class Unused>
  struct Word<4, Unused> {
    using Type = unsigned long long;
  };
  using Bits = typename Word<sizeof(T)>::Type;

  Bits bits;
  T pixels[2];
};

template <class T, int N, int Threads, int SharedBytes>
class PlaneSpectrum {
 public:
  using Pair = PixelPair<T>;
  using Bits = typename Pair::Bits;
  static constexpr int kValues = fft::Plan<N>::kFirst, kTeam = fft::Plan<N>::kSecond;
  static constexpr int kLines = Threads / kTeam, kPairs = N / 2;
  static constexpr int kLinePitch = kValues * (kTeam + 1) + 1;  // odd: no bank conflicts
  static constexpr int kResidentRows = (SharedBytes / 8 - kLines * kLinePitch) / kPairs;
  static_assert(kResidentRows >= 0 && kPairs % kLines == 0, "the launcher's shape does not fit");

  struct Shared {
    Complex twiddles[N];
    float partial_sums[Threads + 32];
  };
  static_assert(sizeof(Shared) <= 8 * 1024, "the launcher reserves less");

  S2F_INLINE PlaneSpectrum(Shared& shared, float* scratch)
      : shared_(shared),
        scratch_(reinterpret_cast<Complex*>(scratch) + Index(blockIdx.x) * N * kPairs) {
    for (int i = threadIdx.x; i < N; i += Threads) {
      Complex& twiddle = shared.twiddles[i];
      sincospif(-2.0f * (i / kTeam) * (i % kTeam) / N, &twiddle.im, &twiddle.re);
    }
    __syncthreads();
  }

  // Starts on a plane, activated if there is an affine. Returns the orthonormal size of its unit.
  S2F_INLINE float transform_columns(const T* plane, const float* affine, Index channels) {
    plane_ = reinterpret_cast<const Bits*>(plane);
    activate_ = affine != nullptr;
    scale_ = activate_ ? affine[0] : 1.0f, shift_ = activate_ ? affine[channels] : 0.0f;
    const int line = threadIdx.x % kLines;  // a warp reads along a row
    float norm = 0;
#pragma unroll 1
    for (int pair = line; pair < kPairs; pair += kLines) {
      const int t = thread_index() / kLines;
      Complex values[kValues];
      S2F_UNROLL
      for (int m = 0; m < kValues; ++m) {
        const Complex raw = load_pair(t + kTeam * m, pair);
        values[m] = {activated(raw.re), activated(raw.im)};
        norm += fabsf(values[m].re) + fabsf(values[m].im);
      }
      transform(values, line, t, [] { __syncthreads(); });
      S2F_UNROLL
      for (int m = 0; m < kValues; ++m) row(t + kTeam * m)[pair] = values[m];
    }
    norm = fmaxf(sum_over_block(norm), fft::kSmallestNorm);
    to_units_ = 0.5f / norm;
    return norm / N;
  }

  // Calls use(u, own, mirror, bin) on each bin of the half spectrum, where own and mirror are the
  // places of k and -k in a centred mask. With Restore, the changed bins are transformed back.
  template <bool Restore, class Use>
  S2F_INLINE void transform_rows(Use use) {
    const int line = threadIdx.x / kTeam;  // a team lies within a warp
    const unsigned team = ((1u << kTeam) - 1) << (threadIdx.x % 32 / kTeam * kTeam);
    const auto sync = [team] { __syncwarp(team); };
#pragma unroll 1
    for (int u = line; u <= N / 2; u += kLines) {
      const int t = thread_index() % kTeam;
      Complex *own = row(u) + t / 2, *mirror = row(-u & (N - 1)) + t / 2;
      Complex values[kValues];
      S2F_UNROLL
      for (int m = 0; m < kValues; ++m) {
        const Complex a = own[kTeam / 2 * m], b = mirror[kTeam / 2 * m];
        const Complex column = t % 2 ? fft::second_of_pair(a, b) : fft::first_of_pair(a, b);
        values[m] = fft::scaled(column, to_units_);
      }
      transform(values, line, t, sync);
      S2F_UNROLL
      for (int m = 0; m < kValues; ++m) {
        const int v = t + kTeam * m;
        use(u, place(u, v), place(-u, -v), values[m]);
        values[m] = fft::swapped(values[m]);
      }
      if constexpr (Restore) {
        transform(values, line, t, sync);
        // Even columns go to row u and odd ones to row -u. Where those are one row, all is real.
        S2F_UNROLL
        for (int m = 0; m < kValues; ++m) {
          Complex& target = (t % 2 ? mirror : own)[kTeam / 2 * m];
          if (own != mirror) {
            target = fft::swapped(values[m]);
          } else {
            (t % 2 ? target.im : target.re) = 2 * values[m].im;
          }
        }
      }
    }
  }

  // After transform_rows<true>: writes the plane's gradient. With an affine, it adds to the one
  // that is there, and writes the grad_sums.
  S2F_INLINE void restore_columns(T* grad_plane, const float* affine, float* grad_sums,
                                  Index channels) {
    __syncthreads();
    const int line = threadIdx.x % kLines;
    const float centre = activate_ ? affine[2 * channels] : 0.0f;
    float by_scale = 0, by_shift = 0;
    const auto through_activation = [&](float grad, float raw) {
      const float passed = activate_ && raw * scale_ + shift_ <= 0 ? 0.0f : grad;
      by_scale += passed * (raw - centre), by_shift += passed;
      return passed * scale_;
    };
#pragma unroll 1
    for (int pair = line; pair < kPairs; pair += kLines) {
      const int t = thread_index() / kLines;
      Complex values[kValues];
      S2F_UNROLL
      for (int m = 0; m < kValues; ++m) {
        const int u = t + kTeam * m;
        const Complex a = row(u)[pair], b = row(-u & (N - 1))[pair];
        const Complex z = m < kValues / 2 ? fft::paired(a, b) : fft::paired_mirror(b, a);
        values[m] = fft::swapped(u % (N / 2) == 0 ? a : z);
      }
      transform(values, line, t, [] { __syncthreads(); });
      Bits* column = reinterpret_cast<Bits*>(grad_plane) + (t * kPairs + pair);
      S2F_UNROLL
      for (int m = 0; m < kValues; ++m) {
        const int y = t + kTeam * m;
        const Complex raw = activate_ ? load_pair(y, pair) : Complex{0, 0};
        Bits& target = column[kTeam * m * kPairs];
        Pair out;
        out.bits = activate_ ? target : 0;
        narrow(widen(out.pixels[0]) + through_activation(values[m].im, raw.re), out.pixels[0]);
        narrow(widen(out.pixels[1]) + through_activation(values[m].re, raw.im), out.pixels[1]);
        target = out.bits;
      }
    }
    if (!activate_) return;
    by_scale = sum_over_block(by_scale), by_shift = sum_over_block(by_shift);
    if (threadIdx.x == 0) grad_sums[0] = by_scale, grad_sums[channels] = by_shift;
  }

  // In a fixed order, so that results repeat. It is a barrier too.
  S2F_INLINE float sum_over_block(float value) {
    float* sums = shared_.partial_sums;
    sums[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < 32) {
      for (int i = threadIdx.x + 32; i < Threads; i += 32) value += sums[i];
      sums[Threads + threadIdx.x] = value;
    }
    __syncthreads();
    value = 0;
    for (int i = 0; i < 32; ++i) value += sums[Threads + i];
    return value;
  }

  static S2F_INLINE int place(int u, int v) { return fft::centred<N>(u) * N + fft::centred<N>(v); }

  // Real input makes |F[k]| = |F[-k]|, so a bin takes its mirror's weight too.
  static S2F_INLINE float folded(const float* weights, int u, int own, int mirror) {
    return (__ldg(weights + own) + __ldg(weights + mirror)) * (u % (N / 2) == 0 ? 0.5f : 1.0f);
  }

 private:
  S2F_INLINE Complex* row(int u) const {
    return (u < kResidentRows ? dynamic_shared + kLines * kLinePitch : scratch_) + u * kPairs;
  }

  S2F_INLINE Complex load_pair(int y, int pair) const {
    Pair in;
    in.bits = __ldg(plane_ + y * kPairs + pair);
    return {widen(in.pixels[0]), widen(in.pixels[1])};
  }

  S2F_INLINE float activated(float raw) const {
    const float z = raw * scale_ + shift_;
    return activate_ && z < 0 ? 0.0f : z;
  }

  // Thread t of a team holds elements t, t + kTeam, ... of its line, before and after.
  template <class Sync>
  S2F_INLINE void transform(Complex* values, int line, int t, Sync sync) const {
    Complex* exchange = dynamic_shared + line * kLinePitch;
    fft::dft<kValues>(values);
    S2F_UNROLL
    for (int k = 0; k < kValues; ++k) {
      exchange[k * (kTeam + 1) + t] =
          k ? fft::rotated(values[k], shared_.twiddles[k * kTeam + t]) : values[k];
    }
    sync();  // the team has written
    S2F_UNROLL
    for (int q = 0; q < kValues / kTeam; ++q) {
      Complex part[kTeam];
      S2F_UNROLL
      for (int j = 0; j < kTeam; ++j) part[j] = exchange[(t + kTeam * q) * (kTeam + 1) + j];
      fft::dft<kTeam>(part);
      S2F_UNROLL
      for (int j = 0; j < kTeam; ++j) values[q + kValues / kTeam * j] = part[j];
    }
    sync();  // the team has read
  }

  Shared& shared_;
  Complex* scratch_;
  const Bits* plane_;
  bool activate_;
  float scale_, shift_, to_units_;
};

// 1 / |bin|, and 0 for a bin of zero, which has no direction.
S2F_INLINE float inverse_magnitude(const Complex& bin, float& magnitude) {
  const float square = bin.re * bin.re + bin.im * bin.im;
  const float inverse = square == 0 ? 0.0f : rsqrtf(square);
  magnitude = square * inverse;
  return inverse;
}

// A job is one of `splits` shares of a group's planes. Calls body(b, c, is_first) on each.
template <class Body>
S2F_INLINE void for_each_plane(Index job, Index batch, Index channels, Index groups, Index splits,
                               Body body) {
  const Index per_group = channels / groups, planes = batch * per_group;
  const Index first = planes * (job % splits) / splits, end = planes * (job % splits + 1) / splits;
  for (Index i = first; i < end; ++i) {
    body(i / per_group, job / splits * per_group + i % per_group, i == first);
  }
}

template <class T, int N, int Threads, int SharedBytes>
__global__ void __launch_bounds__(Threads, N == 64 ? 2 : 1)
    energy_forward(const T* x, const float* affine, const float* weights, float* scratch,
                   float* energy, Index batch, Index channels, Index groups, Index splits) {
  using Spectrum = PlaneSpectrum<T, N, Threads, SharedBytes>;
  __shared__ typename Spectrum::Shared shared;
  Spectrum spectrum(shared, scratch);
  for (Index job = blockIdx.x; job < groups * splits; job += gridDim.x) {
    const float* mask = weights + job / splits * N * N;
    for_each_plane(job, batch, channels, groups, splits, [&](Index b, Index c, bool) {
      const Index plane = b * channels + c;
      const float unit =
          spectrum.transform_columns(x + plane * N * N, affine ? affine + c : nullptr, channels);
      float sum = 0;
      spectrum.template transform_rows<false>([&](int u, int own, int mirror, Complex& bin) {
        float magnitude;
        inverse_magnitude(bin, magnitude);
        sum += magnitude * Spectrum::folded(mask, u, own, mirror);
      });
      sum = spectrum.sum_over_block(sum);
      if (threadIdx.x == 0) energy[plane] = sum * unit;
    });
  }
}

// weight_parts is [job][N][N]. A bin always falls to the same thread, so it needs no atomics.
template <class T, int N, int Threads, int SharedBytes>
__global__ void __launch_bounds__(Threads, N == 64 ? 2 : 1)
    energy_backward(const T* x, const float* affine, const float* weights, float* scratch,
                    const float* grad, T* grad_x, float* grad_sums, float* weight_parts,
                    Index batch, Index channels, Index groups, Index splits) {
  using Spectrum = PlaneSpectrum<T, N, Threads, SharedBytes>;
  __shared__ typename Spectrum::Shared shared;
  Spectrum spectrum(shared, scratch);
  for (Index job = blockIdx.x; job < groups * splits; job += gridDim.x) {
    const float* mask = weights + job / splits * N * N;
    float* sums = weight_parts ? weight_parts + job * N * N : nullptr;
    for_each_plane(job, batch, channels, groups, splits, [&](Index b, Index c, bool is_first) {
      const Index plane = b * channels + c;
      const float* own_affine = affine ? affine + c : nullptr;
      const float unit = spectrum.transform_columns(x + plane * N * N, own_affine, channels);
      const float per_magnitude = grad[plane] * unit, per_phase = grad[plane] * 0.5f / N;
      spectrum.template transform_rows<true>([&](int u, int own, int mirror, Complex& bin) {
        float magnitude;
        const float inverse = inverse_magnitude(bin, magnitude);
        if (sums) sums[own] = (is_first ? 0.0f : sums[own]) + per_magnitude * magnitude;
        const float weight = Spectrum::folded(mask, u, own, mirror) * per_phase;
        bin = fft::scaled(fft::scaled(bin, inverse), weight);
      });
      if (grad_x) {
        spectrum.restore_columns(grad_x + plane * N * N, own_affine,
                                 affine ? grad_sums + plane + b * channels : nullptr, channels);
      } else {
        __syncthreads();
      }
    });
    for (int i = N + threadIdx.x; sums && i < N * N / 2; i += Threads) {
      sums[Spectrum::place(-(i / N), -i)] = sums[Spectrum::place(i / N, i)];
    }
  }
}
