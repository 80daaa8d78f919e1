// The parts of BatchNorm and its activation that ride along with a kernel's loads and stores.
// Rows here are interleaved: pixel after pixel, `pitch` floats apart, channels in the lanes.
#pragma once

#include "gemm.h"
#include "kernels.h"
#include "workspace.h"

// Both keep NaN, as torch's ReLU and its gradient do.
S2F_INLINE Vec clamped(Vec z, Vec low, Vec high) {
  z = z < low ? low : z;
  return high < z ? high : z;
}
S2F_INLINE Vec unless_clamped(Vec grad, Vec z, Vec low, Vec high) {
  return z <= low ? Vec{} : z >= high ? Vec{} : grad;
}

inline Index padded_channels(const Tensor& x) { return round_up(x.size[1], kTileColumns); }

// Two float64 sums per channel, fed by short float32 runs.
class ChannelSums {
 public:
  explicit ChannelSums(Index padded) : padded_(padded), sums_(2 * padded) {}

  void add(Index c, Vec first, Vec second) {
    add_to(sums_ + c, first);
    add_to(sums_ + padded_ + c, second);
  }

  // Adds a run's sum and sum of squares, from those of its differences from a pivot. With one of
  // its values as the pivot, a large mean costs float32 no digits.
  void add_about(Index c, double pivot, double count, double differences, double squares) {
    sums_[c] += count * pivot + differences;
    sums_[padded_ + c] += (count * pivot + 2 * differences) * pivot + squares;
  }

  void flush_to_moments(const Tensor& moments, double count, int part) {
    for (Index c = 0; c < moments.size[1]; ++c) {
      *moments.at<double>(0, c, part) = count;
      *moments.at<double>(1, c, part) = sums_[c];
      *moments.at<double>(2, c, part) = sums_[padded_ + c];
    }
  }

  void flush_to_grad_sums(const Tensor& grad_sums, Index image, int part) {
    for (Index c = 0; c < grad_sums.size[2]; ++c) {
      *grad_sums.at<double>(image, 0, c, part) += sums_[c];
      *grad_sums.at<double>(image, 1, c, part) += sums_[padded_ + c];
    }
    sums_.clear();
  }

 private:
  Index padded_;
  Buffer<double> sums_;
};

// Rows of a [.., rows, C] tensor, padded to whole vectors.
inline void read_rows(const float* source, Index rows, Index channels, float* target, Index pitch) {
  for (Index row = 0; row < rows; ++row) {
    std::copy_n(source + row * channels, channels, target + row * pitch);
  }
}

class Activation {
 public:
  explicit Activation(const Activated& input)
      : input_(input), padded_(padded_channels(input.x)), affine_(3 * padded_), sums_(padded_) {}

  void start(Index image) {
    if (!input_.affine) return;
    const float* own = input_.affine->at<float>(input_.affine->size[0] > 1 ? image : 0);
    read_rows(own, 3, input_.x.size[1], affine_, padded_);
  }

  void apply(const float* raw, float* out, Index pixels, Index pitch) const {
    if (!input_.affine) return;
    const Vec low = broadcast(input_.low), high = broadcast(input_.high);
    for (Index c = 0; c < padded_; c += kLanes) {
      const Vec scale = load(affine_ + c), shift = load(affine_ + padded_ + c);
      for (Index i = c; i < pixels * pitch; i += pitch) {
        store(out + i, clamped(load(raw + i) * scale + shift, low, high));
      }
    }
  }

  // Turns the gradient of the activated pixels into that of the raw ones, in place.
  void backward(const float* raw, float* grad, Index pixels) {
    if (!input_.affine) return;
    const Vec low = broadcast(input_.low), high = broadcast(input_.high);
    for (Index c = 0; c < padded_; c += kLanes) {
      const Vec scale = load(affine_ + c), shift = load(affine_ + padded_ + c);
      const Vec centre = load(affine_ + kCentreRow * padded_ + c);
      Vec grad_scale = {}, grad_shift = {};
      for (Index i = c; i < pixels * padded_; i += padded_) {
        const Vec x = load(raw + i);
        const Vec passed = unless_clamped(load(grad + i), x * scale + shift, low, high);
        grad_scale += passed * (x - centre);
        grad_shift += passed;
        store(grad + i, passed * scale);
      }
      sums_.add(c, grad_scale, grad_shift);
    }
  }

  void flush(const Tensor& grad_sums, Index image, int part) {
    sums_.flush_to_grad_sums(grad_sums, image, part);
  }

 private:
  const Activated& input_;
  Index padded_;
  Buffer<> affine_;
  ChannelSums sums_;
};

// What flows back to a conv's output y through its statistics: a constant, and a multiple of y.
class Terms {
 public:
  Terms(const MaybeTensor& terms, Index pitch) : pitch_(pitch), terms_(2 * pitch) {
    if (terms) read_rows(terms->at<float>(), 2, terms->size[1], terms_, pitch);
  }

  void add(const float* y, float* grad, Index pixels) const {
    for (Index c = 0; c < pitch_; c += kLanes) {
      const Vec constant = load(terms_ + c), slope = load(terms_ + pitch_ + c);
      for (Index i = c; i < pixels * pitch_; i += pitch_) {
        add_to(grad + i, constant + slope * load(y + i));
      }
    }
  }

 private:
  Index pitch_;
  Buffer<> terms_;
};

// Reads the whole gradient of a conv's output.
class GradientReader {
 public:
  GradientReader(const OutputGradient& gradient, Index pixels)
      : pitch(padded_channels(gradient.grad)),
        gradient_(gradient),
        terms_(gradient.terms, pitch),
        y_(pixels * pitch) {}

  void operator()(Index image, Index y, Index x, Index pixels, float* row) const {
    const Span span = {image, 0, y, x, gradient_.grad.size[1], pixels};
    read(gradient_.grad, span, row, interleaved(pitch));
    if (!gradient_.terms) return;
    read(*gradient_.y, span, y_, interleaved(pitch));
    terms_.add(y_, row, pixels);
  }

  const Index pitch;

 private:
  const OutputGradient& gradient_;
  Terms terms_;
  Buffer<> y_;
};
