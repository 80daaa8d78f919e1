// Winograd F(4x4, 3x3): 36 multiplies per tile and channel pair, where a direct conv takes 144.
//   output = A' [ (G weights G') . (B' input B) ] A
// The points are 0, +-3/4, +-3/2 and infinity, which round less in float32 than 0, +-1, +-2.
#pragma once

#include "simd.h"

namespace winograd {

constexpr int kTile = 4, kWindow = 6, kPoints = kWindow * kWindow;
constexpr float kNear = 0.75f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

struct Input {  // B'
  static constexpr int kIn = 6, kOut = 6;
  static S2F_INLINE void apply(const Vec* d, Vec* out) {
    const Vec near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
    const Vec far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
    out[0] = d[4] - (kNear2 + kFar2) * d[2] + kNear2 * kFar2 * d[0];
    out[1] = near_even + kNear * near_odd;
    out[2] = near_even - kNear * near_odd;
    out[3] = far_even + kFar * far_odd;
    out[4] = far_even - kFar * far_odd;
    out[5] = d[5] - (kNear2 + kFar2) * d[3] + kNear2 * kFar2 * d[1];
  }
};

struct Output {  // A'
  static constexpr int kIn = 6, kOut = 4;
  static S2F_INLINE void apply(const Vec* m, Vec* out) {
    const Vec near_even = m[1] + m[2], near_odd = m[1] - m[2];
    const Vec far_even = m[3] + m[4], far_odd = m[3] - m[4];
    out[0] = m[0] + near_even + far_even;
    out[1] = kNear * near_odd + kFar * far_odd;
    out[2] = kNear2 * near_even + kFar2 * far_even;
    out[3] = m[5] + kNear2 * kNear * near_odd + kFar2 * kFar * far_odd;
  }
};

struct OutputGradient {  // A
  static constexpr int kIn = 4, kOut = 6;
  static S2F_INLINE void apply(const Vec* g, Vec* out) {
    const Vec near_even = g[0] + kNear2 * g[2], near_odd = g[1] + kNear2 * g[3];
    const Vec far_even = g[0] + kFar2 * g[2], far_odd = g[1] + kFar2 * g[3];
    out[0] = g[0];
    out[1] = near_even + kNear * near_odd;
    out[2] = near_even - kNear * near_odd;
    out[3] = far_even + kFar * far_odd;
    out[4] = far_even - kFar * far_odd;
    out[5] = g[3];
  }
};

// The Lagrange denominators of the points.
constexpr float kZeroScale = 1 / (kNear2 * kFar2);
constexpr float kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2));
constexpr float kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));

struct Weights {  // G
  static constexpr int kIn = 3, kOut = 6;
  static S2F_INLINE void apply(const Vec* w, Vec* out) {
    const Vec cubic[4] = {w[0], w[1], w[2], Vec{}};
    OutputGradient::apply(cubic, out);
    out[0] *= kZeroScale;
    out[1] *= kNearScale, out[2] *= kNearScale;
    out[3] *= kFarScale, out[4] *= kFarScale;
    out[5] = w[2];
  }
};

struct WeightGradient {  // G'
  static constexpr int kIn = 6, kOut = 3;
  static S2F_INLINE void apply(const Vec* u, Vec* out) {
    const Vec scaled[6] = {u[0] * kZeroScale, u[1] * kNearScale, u[2] * kNearScale,
                           u[3] * kFarScale,  u[4] * kFarScale,  Vec{}};
    Vec powers[4];
    Output::apply(scaled, powers);
    out[0] = powers[0], out[1] = powers[1], out[2] = powers[2] + u[5];
  }
};

// Applies a transform along both axes: from(row, column) in, to(row, column, value) out.
template <class Transform, class From, class To>
S2F_INLINE void both_axes(From from, To to) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vec half_done[kOut][kIn];
  S2F_UNROLL
  for (int column = 0; column < kIn; ++column) {
    Vec in[kIn], out[kOut];
    S2F_UNROLL
    for (int row = 0; row < kIn; ++row) in[row] = from(row, column);
    Transform::apply(in, out);
    S2F_UNROLL
    for (int row = 0; row < kOut; ++row) half_done[row][column] = out[row];
  }
  S2F_UNROLL
  for (int row = 0; row < kOut; ++row) {
    Vec out[kOut];
    Transform::apply(half_done[row], out);
    S2F_UNROLL
    for (int column = 0; column < kOut; ++column) to(row, column, out[column]);
  }
}

}  // namespace winograd
