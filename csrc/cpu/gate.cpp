// Multiplies a BatchNorm's affine by LFA's gain. `sharing` channels in a row share one weight.
// The gain is ReLU(weight * per_energy * their energy), or without per_energy a sigmoid.
#include <cmath>

#include "kernels.h"

namespace {

struct Gain {
  Gain(double weight, std::optional<double> per_energy, const Tensor& energy, Index b, Index first,
       Index sharing) {
    for (Index c = first; c < first + sharing; ++c) level += energy.get(b, c);
    level *= per_energy.value_or(1);
    const double z = weight * level;
    // In float32, as torch's: a gate that has rounded to 1 passes no gradient.
    value = per_energy ? (z < 0 ? 0 : z) : float(1 / (1 + std::exp(-z)));
    slope = per_energy ? (z <= 0 ? 0 : 1) : value * (1 - value);
  }

  double level = 0, value, slope;
};

}  // namespace

void gate(const Tensor& weights, Index sharing, std::optional<double> per_energy,
          const Tensor& affine, const Tensor& energy, const Tensor& gated) {
  for (Index b = 0; b < energy.size[0]; ++b) {
    for (Index w = 0; w < weights.size[0]; ++w) {
      const Gain gain(weights.get(w), per_energy, energy, b, w * sharing, sharing);
      for (Index c = w * sharing; c < (w + 1) * sharing; ++c) {
        gated.set(affine.get(0, kScale, c) * gain.value, b, kScale, c);
        gated.set(affine.get(0, kShift, c) * gain.value, b, kShift, c);
        gated.set(affine.get(0, kCentreRow, c), b, kCentreRow, c);
      }
    }
  }
}

void gate_backward(const Tensor& weights, Index sharing, std::optional<double> per_energy,
                   const Tensor& affine, const Tensor& energy, const Tensor& grad_sums,
                   const Tensor& sums, const Tensor& grad_energy, const Tensor& grad_weights) {
  for (Index w = 0; w < weights.size[0]; ++w) {
    double by_weight = 0;
    for (Index b = 0; b < energy.size[0]; ++b) {
      const Gain gain(weights.get(w), per_energy, energy, b, w * sharing, sharing);
      double by_gain = 0;
      for (Index c = w * sharing; c < (w + 1) * sharing; ++c) {
        const double by_scale = grad_sums.sum_parts(b, 0, c),
                     by_shift = grad_sums.sum_parts(b, 1, c);
        const double scale = affine.get(0, kScale, c), centre = affine.get(0, kCentreRow, c);
        by_gain += by_scale * scale + by_shift * (affine.get(0, kShift, c) + centre * scale);
        sums.set(by_scale * gain.value, b, 0, c), sums.set(by_shift * gain.value, b, 1, c);
      }
      const double passed = by_gain * gain.slope;
      by_weight += passed * gain.level;
      for (Index c = w * sharing; c < (w + 1) * sharing; ++c) {
        grad_energy.set(passed * weights.get(w) * per_energy.value_or(1), b, c);
      }
    }
    grad_weights.set(by_weight, w);
  }
}
