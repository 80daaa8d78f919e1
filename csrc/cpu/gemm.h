// The small matrix product behind the stem and the Winograd convolutions.
#pragma once

#include "tensor.h"

// A register tile: enough independent sums to hide the latency of a multiply-add.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 4;
#endif
constexpr int kTileColumns = 2 * kLanes;

// c[rows, columns] (+)= a[rows, depth] b[depth, columns], in whole tiles. `a` has any strides.
template <bool Accumulate>
S2F_INLINE void gemm(Index rows, Index columns, Index depth, const float* a, Block a_strides,
                     const float* b, Index b_pitch, float* c, Index c_pitch) {
  for (Index i = 0; i < rows; i += kTileRows) {
    for (Index j = 0; j < columns; j += kTileColumns) {
      Vec sums[kTileRows][2] = {};
      const float* factors = a + i * a_strides.outer;
      const float* vectors = b + j;
      for (Index k = 0; k < depth; ++k, factors += a_strides.inner, vectors += b_pitch) {
        const Vec left = load(vectors), right = load(vectors + kLanes);
        S2F_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          const float factor = factors[r * a_strides.outer];
          sums[r][0] += factor * left;
          sums[r][1] += factor * right;
        }
      }
      S2F_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        S2F_UNROLL
        for (int half = 0; half < 2; ++half) {
          float* target = c + (i + r) * c_pitch + j + half * kLanes;
          Accumulate ? add_to(target, sums[r][half]) : store(target, sums[r][half]);
        }
      }
    }
  }
}
