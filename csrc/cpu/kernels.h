// What Python calls. It checks shapes and allocates every output; see each operator's cpu.py.
// An output named *_parts is zeroed float64 with a slice per thread, which Python adds up.
#pragma once

#include <optional>
#include <vector>

#include "tensor.h"

using MaybeTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Floats = std::vector<float>;

void texture_diversity(const Tensors& images, const Tensor& origins, Index patch,
                       const Tensor& scores, int threads);
void smash(const Tensors& images, const Tensor& origins, Index patch, bool rich_descending,
           const Tensor& views, const Tensor& chosen, int threads);

void srm(const Tensor& x, const Tensor& out, int threads);
void srm_backward(const Tensor& grad, const Tensor& grad_x, int threads);

// The gradient of a conv's output y and of its sums: grad + grad_sums[0] + 2 grad_sums[1] y.
struct OutputGradient {
  Tensor grad;
  MaybeTensor y, grad_sums;
};

void srm_conv(const Tensor& x, const Floats& mean, const Floats& std, const Tensor& taps,
              const MaybeTensor& bias, const Tensor& out, const MaybeTensor& sum_parts,
              int threads);
void srm_conv_grad_taps(const Tensor& x, const Floats& mean, const Floats& std,
                        const OutputGradient& gradient, const Tensor& tap_parts, int threads);
void srm_conv_grad_input(const OutputGradient& gradient, const Tensor& taps, const Tensor& grad_x,
                         int threads);

void spectral_energy(const Tensor& x, const MaybeTensor& affine, const Tensor& weights,
                     const Tensor& energy, Index splits, int threads);
void spectral_energy_backward(const Tensor& x, const MaybeTensor& affine, const Tensor& weights,
                              const Tensor& grad, const MaybeTensor& grad_x,
                              const MaybeTensor& grad_affine, const MaybeTensor& grad_weights,
                              Index splits, int threads);

// clamp(x * affine[b,0,c] + affine[b,1,c], low, high), or x itself without an affine.
struct Activated {
  Tensor x;
  MaybeTensor affine;
  float low, high;
};

void norm_relu(const Activated& input, bool pool, const Tensor& out, int threads);
void norm_relu_backward(const Activated& input, bool pool, const Tensor& grad, const Tensor& grad_x,
                        const Tensor& affine_parts, int threads);

void norm_conv(const std::vector<Activated>& inputs, const Tensor& weight, const Tensor& out,
               const MaybeTensor& sum_parts, int threads);
void norm_conv_backward(const Activated& input, const Tensor& weight,
                        const OutputGradient& gradient, const MaybeTensor& grad_x,
                        const MaybeTensor& affine_parts, const MaybeTensor& weight_parts,
                        int threads);
