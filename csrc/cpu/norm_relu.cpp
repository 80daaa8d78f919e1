// BatchNorm's affine map and the activation, with the 3x3 stride-2 average pool if one follows.
// A thread owns a band of rows, staged in cache, so the activated image never reaches memory.
#include "batch_norm.h"

namespace {

constexpr float kPoolWeight = 1.0f / 9;  // padding counts, as in AvgPool2d's default

}  // namespace

void norm_relu(const Activated& input, bool pool, const Tensor& out, int threads) {
  const Tensor& x = input.x;
  const Index channels = x.size[1], width = x.size[3], pitch = padded_channels(x);
  prefer_huge_pages(out);
  parallel(out.size[0] * out.size[2], threads, [&](Index begin, Index end, int) {
    Activation activation(input);
    RowWindow window(3, (width + 2) * pitch);  // a pixel of zeros on each side
    Buffer<> pooled(out.size[3] * pitch);
    for_each_band(begin, end, out.size[2], [&](Index image, Index first, Index last) {
      activation.start(image), window.forget();
      const auto stage = [&](Index y, float* row) {
        if (y < 0 || y >= x.size[2]) return void(std::fill_n(row + pitch, width * pitch, 0.0f));
        read(x, {image, 0, y, 0, channels, width}, row + pitch, interleaved(pitch));
        activation.apply(row + pitch, row + pitch, width, pitch);
      };
      for (Index y = first; y < last; ++y) {
        const float* result = pool ? &pooled[0] : window.get(y, stage) + pitch;
        if (pool) {
          const float* rows[3];
          for (int dy = 0; dy < 3; ++dy) rows[dy] = window.get(2 * y - 1 + dy, stage);
          const auto column = [&](Index i) {
            return load(rows[0] + i) + load(rows[1] + i) + load(rows[2] + i);
          };
          for (Index c = 0; c < pitch; c += kLanes) {
            Vec left = {};
            for (Index i = 0; i < out.size[3] * pitch; i += pitch) {
              const Vec right = column(2 * i + 2 * pitch + c);
              store(pooled + i + c, (left + column(2 * i + pitch + c) + right) * kPoolWeight);
              left = right;
            }
          }
        }
        write(out, {image, 0, y, 0, channels, out.size[3]}, result, interleaved(pitch));
      }
    });
  });
}

void norm_relu_backward(const Activated& input, bool pool, const Tensor& grad,
                        const MaybeTensor& terms, const MaybeTensor& grad_x,
                        const MaybeTensor& grad_sums, int threads) {
  const Tensor& x = input.x;
  const Index channels = x.size[1], width = x.size[3], pitch = padded_channels(x);
  if (grad_x) prefer_huge_pages(*grad_x);
  parallel(x.size[0] * x.size[2], threads, [&](Index begin, Index end, int part) {
    Activation activation(input);
    const Terms of_statistics(terms, pitch);
    const Index grad_row = (grad.size[3] + 1) * pitch;  // a pixel of zeros at the end
    RowWindow window(2, grad_row);
    Buffer<> raw(width * pitch), spread((width + 1) * pitch), zeros(grad_row);
    for_each_band(begin, end, x.size[2], [&](Index image, Index first, Index last) {
      activation.start(image), window.forget();
      const auto stage = [&](Index y, float* row) {
        read(grad, {image, 0, y, 0, channels, grad.size[3]}, row, interleaved(pitch));
      };
      for (Index y = first; y < last; ++y) {
        if (pool) {  // an odd row or column lies in two windows, an even one in one
          const float* upper = window.get(y / 2, stage);
          const float* lower =
              y % 2 && y / 2 + 1 < grad.size[2] ? window.get(y / 2 + 1, stage) : &zeros[0];
          const auto column = [&](Index i) {
            return (load(upper + i) + load(lower + i)) * kPoolWeight;
          };
          for (Index c = 0; c < pitch; c += kLanes) {
            for (Index i = 0; i < grad.size[3] * pitch; i += pitch) {
              store(spread + 2 * i + c, column(i + c));
              store(spread + 2 * i + pitch + c, column(i + c) + column(i + pitch + c));
            }
          }
        } else {
          stage(y, spread);
        }
        const Span span = {image, 0, y, 0, channels, width};
        read(x, span, raw, interleaved(pitch));
        activation.backward(raw, spread, width);
        if (terms) of_statistics.add(raw, spread, width);
        if (grad_x) write(*grad_x, span, spread, interleaved(pitch));
      }
      if (grad_sums) activation.flush(*grad_sums, image, part);
    });
  });
}
