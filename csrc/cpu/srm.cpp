// The 30 SRM residuals. A thread owns a band of rows of one plane. It loads the 25 neighbours of a
// vector of pixels once; the bank is a compile-time constant, so only non-zero taps cost anything.
#include <array>

#include "kernels.h"
#include "srm_bank.h"
#include "stencil.h"

namespace {

constexpr int kFilters = std::size(kBank), kTaps = 25, kCentre = 12;

// What each filter makes of a constant image: zero, but for the rounding of its taps.
constexpr auto kFlatResponse = [] {
  std::array<double, kFilters> sums = {};
  for (int k = 0; k < kFilters; ++k) {
    for (float tap : kBank[k]) sums[k] += tap;
  }
  return sums;
}();

// Filters multiply differences from the centre, so that smooth regions lose no digits.
S2F_INLINE void filter_vector(const float* const* rows, Index x, float* out, Index pitch) {
  const Vec centre = load(rows[2] + x);
  Vec differences[kTaps], sums[5] = {};
  S2F_UNROLL
  for (int t = 0; t < kTaps; ++t) {
    differences[t] = load(rows[t / 5] + x + t % 5 - 2) - centre;
    sums[t % 5] += differences[t];
  }
  // A dense conv multiplies a NaN by its zero taps too. This is 0 or NaN, and does the same.
  const Vec poison = (sums[0] + sums[1] + sums[2] + sums[3] + sums[4]) * 0.0f;
  S2F_UNROLL
  for (int k = 0; k < kFilters; ++k) {
    Vec sum = kFlatResponse[k] == 0 ? poison : poison + float(kFlatResponse[k]) * centre;
    S2F_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (t != kCentre && kBank[k][t] != 0) sum += kBank[k][t] * differences[t];
    }
    store(out + k * pitch + x, sum);
  }
}

S2F_INLINE void send_vector(const float* grads, float* taps, Index pitch) {
  Vec sums[kTaps], any[5] = {};
  S2F_UNROLL
  for (int k = 0; k < kFilters; ++k) any[k % 5] += load(grads + k * pitch);
  const Vec poison = (any[0] + any[1] + any[2] + any[3] + any[4]) * 0.0f;
  S2F_UNROLL
  for (int t = 0; t < kTaps; ++t) sums[t] = poison;
  S2F_UNROLL
  for (int k = 0; k < kFilters; ++k) {
    const Vec grad = load(grads + k * pitch);
    S2F_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (kBank[k][t] != 0) sums[t] += kBank[k][t] * grad;
    }
  }
  S2F_UNROLL
  for (int t = 0; t < kTaps; ++t) store(taps + t * pitch, sums[t]);
}

}  // namespace

void srm(const Tensor& x, const Tensor& out, int threads) {
  const Index channels = x.size[1], height = x.size[2], width = x.size[3];
  prefer_huge_pages(out);
  parallel(x.size[0] * channels * height, threads, [&](Index begin, Index end, int) {
    Neighbourhood<2> around(x, 1);
    Buffer<> residuals(kFilters * around.pitch);
    for_each_band(begin, end, height, [&](Index plane, Index first, Index last) {
      const Index b = plane / channels, c = plane % channels;
      around.start(b, c);
      for (Index y = first; y < last; ++y) {
        around.move_to(y, [](Index, float*) {});
        for (Index i = 0; i < width; i += kLanes) {
          filter_vector(around.rows, i, residuals, around.pitch);
        }
        write(out, {b, c * kFilters, y, 0, kFilters, width}, residuals, planar(around.pitch));
      }
    });
  });
}

void srm_backward(const Tensor& grad, const Tensor& grad_x, int threads) {
  const Index channels = grad_x.size[1], height = grad_x.size[2], width = grad_x.size[3];
  parallel(grad_x.size[0] * channels * height, threads, [&](Index begin, Index end, int) {
    TapScatter<2> scatter(grad_x, 1);
    Buffer<> grads(kFilters * scatter.pitch);
    for_each_band(begin, end, height, [&](Index plane, Index first, Index last) {
      const Index b = plane / channels, c = plane % channels;
      scatter.run(b, c, first, last, [&](Index y, float* taps) {
        read(grad, {b, c * kFilters, y, 0, kFilters, width}, grads, planar(scatter.pitch));
        for (Index i = 0; i < width; i += kLanes) send_vector(grads + i, taps + i, scatter.pitch);
      });
    });
  });
}
