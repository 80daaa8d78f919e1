// Finishes BatchNorm: from a conv's moments to the affine that the next kernel applies, and from
// that kernel's sums to the terms of the gradient. ops/operands.py describes the tensors.
#include <cmath>

#include "kernels.h"

namespace {

double value_or(const MaybeTensor& vector, Index c, double absent) {
  return vector ? vector->get(c) : absent;
}

void track(const Tensor& running, Index c, double value, double share) {
  running.set(running.get(c) + (value - running.get(c)) * share, c);
}

}  // namespace

void batch_norm(const Norm& norm, const MaybeTensor& moments, const Tensor& affine) {
  const bool tracking = moments && norm.batches;
  const Index batches = tracking ? ++*norm.batches->at<int64_t>() : 1;
  for (Index c = 0; c < affine.size[2]; ++c) {
    const double conv_bias = value_or(norm.conv_bias, c, 0);
    double count = 0, centre, variance;
    if (moments) {
      count = moments->sum_parts(0, c);
      centre = moments->sum_parts(1, c) / std::max(count, 1.0);
      variance = std::max(moments->sum_parts(2, c) / std::max(count, 1.0) - centre * centre, 0.0);
    } else {
      centre = norm.running_mean->get(c) - conv_bias, variance = norm.running_var->get(c);
    }
    const double inverse = 1 / std::sqrt(variance + norm.eps);
    // The shift cancels centre * scale, so it must be made from the scale as that is stored.
    const float scale = inverse * value_or(norm.weight, c, 1);
    affine.set(scale, 0, kScale, c);
    affine.set(value_or(norm.bias, c, 0) - centre * scale, 0, kShift, c);
    affine.set(centre, 0, kCentreRow, c);
    affine.set(inverse, 0, kInverseDeviation, c);
    affine.set(count, 0, kCount, c);
    if (tracking && count > 0) {
      const double share = norm.momentum.value_or(1.0 / batches);
      track(*norm.running_mean, c, centre + conv_bias, share);
      track(*norm.running_var, c, variance * count / (count - 1), share);
    }
  }
}

void batch_norm_backward(const Tensor& affine, const Tensors& grad_sums, const MaybeTensor& shared,
                         const MaybeTensor& terms, const Tensor& grad_conv_bias,
                         const Tensor& grad_weight, const Tensor& grad_bias) {
  for (Index c = 0; c < affine.size[2]; ++c) {
    double by_scale = 0, by_shift = 0;
    for (const Tensor& sums : grad_sums) {
      for (Index b = 0; b < sums.size[0]; ++b) {
        by_scale += sums.sum_parts(b, 0, c), by_shift += sums.sum_parts(b, 1, c);
      }
    }
    const double scale = affine.get(0, kScale, c), inverse = affine.get(0, kInverseDeviation, c);
    grad_weight.set(by_scale * inverse, c);
    grad_bias.set(by_shift, c);
    grad_conv_bias.set(by_shift * (terms ? 0 : scale), c);
    if (!terms) continue;
    if (shared) by_scale = shared->get(0, c), by_shift = shared->get(1, c);
    const double per_value = -scale / std::max(affine.get(0, kCount, c), 1.0);
    const float slope = by_scale * per_value * inverse * inverse;
    terms->set(by_shift * per_value - slope * affine.get(0, kCentreRow, c), 0, c);
    terms->set(slope, 1, c);
  }
}
