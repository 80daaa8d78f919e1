// Weighted spectral magnitude. A thread owns one plane at a time, and keeps its half spectrum in
// L2. Every lane runs an FFT of its own: first down the columns, two real ones to a complex
// transform, then, transposed, along the rows u <= N/2. The backward pass transforms again.
#include <array>
#include <cmath>
#include <numeric>

#include "batch_norm.h"

namespace {

using Complex = fft::Complex<Vec>;

template <int N>
const auto kTwiddles = [] {
  std::array<fft::Complex<float>, N> table;
  for (int k = 0; k < N; ++k) {
    table[k] = {float(std::cos(2 * M_PI * k / N)), float(-std::sin(2 * M_PI * k / N))};
  }
  return table;
}();

// kLanes transforms of length N: from(n) gives the input and to(k, value) takes the output.
template <int N, class From, class To>
S2F_INLINE void transform(Complex* between, From from, To to) {
  constexpr int kFirst = fft::Plan<N>::kFirst, kSecond = fft::Plan<N>::kSecond;
  for (int t = 0; t < kSecond; ++t) {
    Complex values[kFirst];
    S2F_UNROLL
    for (int m = 0; m < kFirst; ++m) values[m] = from(t + kSecond * m);
    fft::dft<kFirst>(values);
    between[t] = values[0];
    S2F_UNROLL
    for (int k = 1; k < kFirst; ++k) {
      between[k * (kSecond + 1) + t] = fft::rotated(values[k], kTwiddles<N>[t * k]);
    }
  }
  for (int k = 0; k < kFirst; ++k) {
    Complex values[kSecond];
    S2F_UNROLL
    for (int t = 0; t < kSecond; ++t) values[t] = between[k * (kSecond + 1) + t];
    fft::dft<kSecond>(values);
    S2F_UNROLL
    for (int t = 0; t < kSecond; ++t) to(k + kFirst * t, values[t]);
  }
}

S2F_INLINE Vec magnitude(const Complex& z) { return square_root(z.re * z.re + z.im * z.im); }

// Transposes the kLanes x kLanes floats that from(i) gives, and hands the rows to to(i, row).
template <class From, class To>
S2F_INLINE void transposed(From from, To to) {
  Vec rows[kLanes];
  S2F_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = from(i);
  transpose(rows);
  S2F_UNROLL
  for (int i = 0; i < kLanes; ++i) to(i, rows[i]);
}

// Reads rows of planes. In a channels-last tensor a plane is spread over all of an image's cache
// lines, so the planes that come next are taken out in the same pass.
class PlaneReader {
 public:
  PlaneReader(const Tensor& x, Index per_group)
      : x_(x),
        bundle_(x.stride[1] == 1 ? std::gcd(per_group, kLargestBundle) : 1),
        planes_(bundle_ > 1 ? bundle_ * x.size[2] * x.size[3] : 0) {}

  void operator()(Index b, Index c, Index y, float* row) {
    const Index width = x_.size[3], pitch = bundle_ * width;
    if (bundle_ == 1) return read(x_, {b, c, y, 0, 1, width}, row, planar(width));
    if (const std::pair wanted(b, c - c % bundle_); wanted != held_) {
      for (Index i = 0; i < x_.size[2]; ++i) {
        read(x_, {b, wanted.second, i, 0, bundle_, width}, planes_ + i * pitch, planar(width));
      }
      held_ = wanted;
    }
    std::copy_n(planes_ + y * pitch + c % bundle_ * width, width, row);
  }

 private:
  static constexpr Index kLargestBundle = 4;
  const Tensor& x_;
  Index bundle_;
  std::pair<Index, Index> held_{-1, -1};
  Buffer<> planes_;
};

// Half spectra and their weights are [strip][v], with kLanes values of u in each vector. The last
// strip is there for u = N/2; its other lanes weigh nothing.
template <int N>
class PlaneSpectrum {
 public:
  PlaneSpectrum(const Tensor& x, const MaybeTensor& affine, Index per_group)
      : read_row_(x, per_group), affine_(affine) {}

  // Real input makes |F[k]| = |F[-k]|, so a bin takes its mirror's weight too.
  void fold_weights(const float* weights) {
    for (int strip = 0; strip < kStrips; ++strip) {
      for (int i = 0; i < kLanes; ++i) {
        const int u = strip * kLanes + i;
        const float share = u > N / 2 ? 0.0f : u % (N / 2) == 0 ? 0.5f : 1.0f;
        const float* __restrict own = weights + fft::centred<N>(u) * N;
        const float* __restrict mirror = weights + fft::centred<N>(-u) * N;
        float* __restrict row = pixels_ + i * kPitch;
        row[0] = share * (own[0] + mirror[0]);
        for (int j = 1; j < N; ++j) row[j] = share * (own[j] + mirror[N - j]);
      }
      for (int j = 0; j < N; j += kLanes) {
        transposed([&](int i) { return load(pixels_ + i * kPitch + j); },
                   [&](int i, Vec row) { weights_[strip * N + fft::centred<N>(j + i)] = row; });
      }
    }
  }

  float energy(Index b, Index c) {
    const float unit = transform_columns(b, c);
    double total = 0;
    for (int strip = 0; strip < kStrips; ++strip) {
      const Complex* line = spectrum_ + strip * N;
      const Vec* weights = weights_ + strip * N;
      Vec sum = {};
      transform<N>(
          between_, [&](int x) { return line[x]; },
          [&](int v, const Complex& bin) { sum += magnitude(bin) * weights[v]; });
      total += sum_lanes(sum);
    }
    return total * unit;
  }

  // Adds grad |F| to `magnitudes`, if given, and writes the gradients that are asked for.
  void backward(Index b, Index c, float grad, Vec* magnitudes, const MaybeTensor& grad_x,
                const MaybeTensor& grad_sums) {
    const float per_magnitude = grad * transform_columns(b, c), per_phase = grad * 0.5f / N;
    for (int strip = 0; strip < kStrips; ++strip) {
      Complex *line = spectrum_ + strip * N, *phases = line_;
      const Vec* weights = weights_ + strip * N;
      transform<N>(
          between_, [&](int x) { return line[x]; },
          [&](int v, const Complex& bin) {
            const Vec size = magnitude(bin);
            if (magnitudes) magnitudes[strip * N + v] += per_magnitude * size;
            phases[v] = fft::scaled(bin, size == 0 ? Vec{} : weights[v] / size);
          });
      if (!grad_x) continue;
      transform<N>(
          between_, [&](int v) { return fft::swapped(phases[v]); },
          [&](int x, const Complex& z) { line[x] = fft::scaled(fft::swapped(z), per_phase); });
    }
    if (!grad_x) return;
    restore_columns();
    write_gradient(b, c, *grad_x, grad_sums);
  }

  // Spreads the half spectrum's sums over a whole centred plane.
  void unfold(const Vec* magnitudes, float* plane) {
    for (int strip = 0; strip < kStrips; ++strip) {
      for (int j = 0; j < N; j += kLanes) {
        transposed([&](int i) { return magnitudes[strip * N + fft::centred<N>(j + i)]; },
                   [&](int i, Vec row) { store(pixels_ + i * kPitch + j, row); });
      }
      for (int i = 0, u = strip * kLanes; i < kLanes && u <= N / 2; ++i, ++u) {
        const float* __restrict row = pixels_ + i * kPitch;
        float* __restrict mirror = plane + fft::centred<N>(-u) * N;
        mirror[0] = row[0];
        for (int j = 1; j < N; ++j) mirror[j] = row[N - j];
        std::copy_n(row, N, plane + fft::centred<N>(u) * N);
      }
    }
  }

  static constexpr int kStrips = N / 2 / kLanes + 1;

 private:
  static constexpr int kPitch = N + 16;  // columns must not share cache sets

  std::pair<float, float> scale_and_shift(Index c) const {
    return {*affine_->at<float>(0, kScale, c), *affine_->at<float>(0, kShift, c)};
  }

  // Stages the activated plane, and returns the sum of its absolute values.
  float stage(Index b, Index c) {
    const bool activate = affine_.has_value();
    const auto [scale, shift] = activate ? scale_and_shift(c) : std::pair(1.0f, 0.0f);
    Vec total = {};
    for (int y = 0; y < N; ++y) {
      float* row = pixels_ + y * kPitch;
      read_row_(b, c, y, row);
      Vec sum = {};
      for (int i = 0; i < N; i += kLanes) {
        Vec v = load(row + i);
        if (activate) store(row + i, v = clamped(v * scale + shift, Vec{}, broadcast(INFINITY)));
        sum += absolute(v);
      }
      total += sum;
    }
    return sum_lanes(total);
  }

  // Fills the spectrum with the columns' transforms. Returns the orthonormal size of its unit.
  float transform_columns(Index b, Index c) {
    const float norm = std::max(stage(b, c), fft::kSmallestNorm), scale = 0.5f / norm;
    Complex* pair = line_;
    for (int x = 0; x < N; x += 2 * kLanes) {
      const float* columns = pixels_ + x;
      transform<N>(
          between_,
          [&](int y) {
            return Complex{load(columns + y * kPitch), load(columns + y * kPitch + kLanes)};
          },
          [&](int u, const Complex& z) { pair[u] = fft::scaled(z, scale); });
      for (int strip = 0; strip < kStrips; ++strip) {
        Complex* line = spectrum_ + strip * N + x;
        const auto own = [&](int i) -> const Complex& { return pair[strip * kLanes + i]; };
        const auto mirror = [&](int i) -> const Complex& {
          return pair[-(strip * kLanes + i) & (N - 1)];
        };
        for (Vec Complex::* part : {&Complex::re, &Complex::im}) {
          transposed([&](int i) { return fft::first_of_pair(own(i), mirror(i)).*part; },
                     [&](int i, Vec row) { line[i].*part = row; });
          transposed([&](int i) { return fft::second_of_pair(own(i), mirror(i)).*part; },
                     [&](int i, Vec row) { line[kLanes + i].*part = row; });
        }
      }
    }
    return norm / N;
  }

  // The transpose of transform_columns: from the spectrum back to pixels.
  void restore_columns() {
    Complex* pair = line_;
    for (int x = 0; x < N; x += 2 * kLanes) {
      for (int strip = 0; strip < kStrips; ++strip) {
        const Complex* line = spectrum_ + strip * N + x;
        Complex halves[2][kLanes];
        for (int half = 0; half < 2; ++half) {
          for (Vec Complex::* part : {&Complex::re, &Complex::im}) {
            transposed([&](int i) { return line[half * kLanes + i].*part; },
                       [&](int i, Vec row) { halves[half][i].*part = row; });
          }
        }
        for (int i = 0, u = strip * kLanes; i < kLanes && u <= N / 2; ++i, ++u) {
          const Complex own = fft::paired(halves[0][i], halves[1][i]);
          const Complex mirror = fft::paired_mirror(halves[0][i], halves[1][i]);
          if (u % (N / 2) == 0) {
            pair[u] = own + mirror;
          } else {
            pair[u] = own, pair[N - u] = mirror;
          }
        }
      }
      float* columns = pixels_ + x;
      transform<N>(
          between_, [&](int u) { return fft::swapped(pair[u]); },
          [&](int y, const Complex& z) {
            store(columns + y * kPitch, z.im), store(columns + y * kPitch + kLanes, z.re);
          });
    }
  }

  // With an affine, this adds to the gradient that is there.
  void write_gradient(Index b, Index c, const Tensor& grad_x, const MaybeTensor& grad_sums) {
    double grad_scale = 0, grad_shift = 0;
    for (int y = 0; y < N; ++y) {
      float* row = pixels_ + y * kPitch;
      if (affine_) {
        const auto [scale, shift] = scale_and_shift(c);
        const float centre = *affine_->at<float>(0, kCentreRow, c);
        float raw[N], earlier[N];
        read(grad_x, {b, c, y, 0, 1, N}, earlier, planar(N));
        read_row_(b, c, y, raw);
        Vec by_scale = {}, by_shift = {};
        for (int i = 0; i < N; i += kLanes) {
          const Vec x = load(raw + i);
          const Vec passed =
              unless_clamped(load(row + i), x * scale + shift, Vec{}, broadcast(INFINITY));
          by_scale += passed * (x - centre), by_shift += passed;
          store(row + i, load(earlier + i) + passed * scale);
        }
        grad_scale += sum_lanes(by_scale), grad_shift += sum_lanes(by_shift);
      }
      write(grad_x, {b, c, y, 0, 1, N}, row, planar(N));
    }
    if (!affine_) return;
    *grad_sums->at<float>(b, 0, c) = grad_scale;
    *grad_sums->at<float>(b, 1, c) = grad_shift;
  }

  PlaneReader read_row_;
  const MaybeTensor& affine_;
  Buffer<> pixels_{N * kPitch};
  Buffer<Complex> spectrum_{kStrips * N}, line_{N}, between_{N + fft::Plan<N>::kFirst};
  Buffer<Vec> weights_{kStrips * N};
};

// A job is one of `splits` shares of a group's planes. Calls body(spectrum, job, for_each_plane).
template <class Body>
void for_each_job(const Tensor& x, const MaybeTensor& affine, const Tensor& weights, Index splits,
                  int threads, Body body) {
  const Index groups = weights.size[0], per_group = x.size[1] / groups;
  const Index planes = x.size[0] * per_group;
  parallel(groups * splits, threads, [&](Index begin, Index end, int) {
    const auto run = [&](auto spectrum) {
      for (Index job = begin; job < end; ++job) {
        const Index group = job / splits, split = job % splits;
        spectrum.fold_weights(weights.at<float>(group));
        body(spectrum, job, [&](auto visit) {
          for (Index i = planes * split / splits; i < planes * (split + 1) / splits; ++i) {
            visit(i / per_group, group * per_group + i % per_group);
          }
        });
      }
    };
    switch (x.size[2]) {
      case 64:
        return run(PlaneSpectrum<64>(x, affine, per_group));
      case 128:
        return run(PlaneSpectrum<128>(x, affine, per_group));
      case 256:
        return run(PlaneSpectrum<256>(x, affine, per_group));
      case 512:
        return run(PlaneSpectrum<512>(x, affine, per_group));
      default:
        throw std::logic_error("no CPU kernel for this size");
    }
  });
}

}  // namespace

void spectral_energy(const Tensor& x, const MaybeTensor& affine, const Tensor& weights,
                     const Tensor& energy, Index splits, int threads) {
  for_each_job(x, affine, weights, splits, threads, [&](auto& spectrum, Index, auto planes) {
    planes([&](Index b, Index c) { *energy.at<float>(b, c) = spectrum.energy(b, c); });
  });
}

void spectral_energy_backward(const Tensor& x, const MaybeTensor& affine, const Tensor& weights,
                              const Tensor& grad, const MaybeTensor& grad_x,
                              const MaybeTensor& grad_sums, const MaybeTensor& grad_weights,
                              Index splits, int threads) {
  if (grad_x) prefer_huge_pages(*grad_x);
  for_each_job(x, affine, weights, splits, threads, [&](auto& spectrum, Index job, auto planes) {
    const Buffer<Vec> magnitudes(grad_weights ? spectrum.kStrips * x.size[2] : 0);
    planes([&](Index b, Index c) {
      spectrum.backward(b, c, *grad.at<float>(b, c), grad_weights ? &magnitudes[0] : nullptr,
                        grad_x, grad_sums);
    });
    if (grad_weights)
      spectrum.unfold(magnitudes, grad_weights->at<float>(job / splits, job % splits));
  });
}
