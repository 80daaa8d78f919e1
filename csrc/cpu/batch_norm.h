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

  // Moves the sums into target[2][channels], whose rows are `pitch` apart.
  void flush(double* target, Index pitch, Index channels) {
    for (Index c = 0; c < channels; ++c) {
      target[c] += sums_[c];
      target[pitch + c] += sums_[padded_ + c];
    }
    sums_.clear();
  }

 private:
  Index padded_;
  Buffer<double> sums_;
};

class Activation {
 public:
  explicit Activation(const Activated& input)
      : input_(input), padded_(padded_channels(input.x)), affine_(2 * padded_), sums_(padded_) {}

  void start(Index image) {
    if (!input_.affine) return;
    for (Index c = 0; c < input_.x.size[1]; ++c) {
      affine_[c] = *input_.affine->at<float>(image, 0, c);
      affine_[padded_ + c] = *input_.affine->at<float>(image, 1, c);
    }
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
      Vec grad_scale = {}, grad_shift = {};
      for (Index i = c; i < pixels * padded_; i += padded_) {
        const Vec x = load(raw + i);
        const Vec passed = unless_clamped(load(grad + i), x * scale + shift, low, high);
        grad_scale += passed * x;
        grad_shift += passed;
        store(grad + i, passed * scale);
      }
      sums_.add(c, grad_scale, grad_shift);
    }
  }

  // Adds the affine's gradient so far to parts[part, image].
  void flush(const Tensor& parts, int part, Index image) {
    sums_.flush(parts.at<double>(part, image), parts.stride[2], input_.x.size[1]);
  }

 private:
  const Activated& input_;
  Index padded_;
  Buffer<> affine_;
  ChannelSums sums_;
};

// Reads the whole gradient of a conv's output, with what flows back through its statistics.
class GradientReader {
 public:
  GradientReader(const OutputGradient& gradient, Index pixels)
      : pitch(padded_channels(gradient.grad)),
        gradient_(gradient),
        terms_(2 * pitch),
        y_(pixels * pitch) {
    for (Index c = 0; gradient.grad_sums && c < gradient.grad.size[1]; ++c) {
      terms_[c] = *gradient.grad_sums->at<double>(0, c);
      terms_[pitch + c] = 2 * *gradient.grad_sums->at<double>(1, c);
    }
  }

  void operator()(Index image, Index y, Index x, Index pixels, float* row) const {
    const Span span = {image, 0, y, x, gradient_.grad.size[1], pixels};
    read(gradient_.grad, span, row, interleaved(pitch));
    if (!gradient_.grad_sums) return;
    read(*gradient_.y, span, y_, interleaved(pitch));
    for (Index c = 0; c < pitch; c += kLanes) {
      const Vec constant = load(terms_ + c), slope = load(terms_ + pitch + c);
      for (Index i = c; i < pixels * pitch; i += pitch) {
        add_to(row + i, constant + slope * load(y_ + i));
      }
    }
  }

  const Index pitch;

 private:
  const OutputGradient& gradient_;
  Buffer<> terms_, y_;
};
