// SRM and a 3x3 conv as one 7x7 filter (srm_conv/fold.py makes its taps). A thread owns a band of
// rows. For a short run of pixels it lays the 49 differences per channel out in L1, and multiplies
// them by the taps. The first and last pixel of a row have taps of their own, as do those rows.
#include "batch_norm.h"
#include "stencil.h"

namespace {

constexpr int kRadius = 3, kSide = 7, kTaps = 49, kCentre = 24;
constexpr Index kRun = 64;
constexpr int kFirst = 0, kInner = 1, kLast = 2;

int edge_class(Index i, Index size) { return i == 0 ? kFirst : i == size - 1 ? kLast : kInner; }

// Calls body(x) for the first and the last pixel of a row, which may be the same.
template <class Body>
void for_each_end(Index width, Body body) {
  body(0);
  if (width > 1) body(width - 1);
}

// taps[3][3][depth][outputs], padded with zeros to whole tiles.
struct PaddedTaps {
  PaddedTaps(Index depth, Index outputs)
      : depth(depth),
        pitch(round_up(outputs, kTileColumns)),
        class_size(round_up(depth, kTileRows) * pitch),
        values(9 * class_size) {}

  explicit PaddedTaps(const Tensor& taps) : PaddedTaps(taps.size[2], taps.size[3]) {
    for (int i = 0; i < 9; ++i) {
      copy_block(taps.at<float>(i / 3, i % 3), {taps.stride[2], taps.stride[3]}, of(i / 3, i % 3),
                 planar(pitch), {depth, taps.size[3]});
    }
  }

  float* of(int row, int column) const { return values + (row * 3 + column) * class_size; }

  const Index depth, pitch, class_size;
  Buffer<> values;
};

// values[(c, tap)][pixel]: each neighbour less the centre, and the centre itself.
class Differences {
 public:
  Differences(const Tensor& x, const Floats& mean, const Floats& std)
      : values(round_up(x.size[1] * kTaps, kTileRows) * kRun),
        x_(x),
        mean_(mean),
        std_(std),
        around_(x, x.size[1]) {}

  void start(Index image) { around_.start(image, 0); }

  void move_to(Index y) {
    around_.move_to(y, [&](Index c, float* row) {
      if (mean_.empty()) return;
      const float mean = mean_[c], scale = 1 / std_[c];
      for (Index i = 0; i < x_.size[3]; ++i) row[i] = (row[i] - mean) * scale;
    });
  }

  void lay_out(Index x) const {
    for (Index c = 0; c < x_.size[1]; ++c) {
      for (Index i = 0; i < kRun && x + i < x_.size[3]; i += kLanes) {
        const Index at = c * around_.pitch + x + i;
        const Vec centre = load(around_.rows[kRadius] + at);
        float* target = values + c * kTaps * kRun + i;
        for (int dy = 0; dy < kSide; ++dy) {
          const float* row = around_.rows[dy] + at - kRadius;
          for (int dx = 0; dx < kSide; ++dx) {
            store(target + (dy * kSide + dx) * kRun, load(row + dx) - centre);
          }
        }
        store(target + kCentre * kRun, centre);
      }
    }
  }

  Buffer<> values;

 private:
  const Tensor& x_;
  const Floats &mean_, &std_;
  Neighbourhood<kRadius> around_;
};

// One pixel's outputs: the sum over k of factors[k * step] * taps[k][:].
void filter_pixel(const float* factors, Index step, const float* taps, Index depth, Index pitch,
                  float* out) {
  for (Index o = 0; o < pitch; o += kTileColumns) {
    Vec sums[kSide][2] = {};
    for (Index k = 0; k < depth; k += kSide) {
      S2F_UNROLL
      for (int i = 0; i < kSide; ++i) {
        sums[i][0] += factors[(k + i) * step] * load(taps + (k + i) * pitch + o);
        sums[i][1] += factors[(k + i) * step] * load(taps + (k + i) * pitch + o + kLanes);
      }
    }
    for (int half = 0; half < 2; ++half) {
      for (int i = 1; i < kSide; ++i) sums[0][half] += sums[i][half];
      store(out + o + half * kLanes, sums[0][half]);
    }
  }
}

void add_row_sums(float* row, Index width, Index channel, ChannelSums& sums) {
  const float pivot = row[width / 2];
  store(row + width, broadcast(pivot));
  Vec values = {}, squares = {};
  for (Index x = 0; x < width; x += kLanes) {
    const Vec v = load(row + x) - pivot;
    values += v, squares += v * v;
  }
  sums.add_about(channel, pivot, width, sum_lanes(values), sum_lanes(squares));
}

}  // namespace

void srm_conv(const Tensor& x, const Floats& mean, const Floats& std, const Tensor& folded,
              const MaybeTensor& bias, const Tensor& out, const MaybeTensor& moments, int threads) {
  const Index outputs = out.size[1], height = x.size[2], width = x.size[3];
  const Index pitch = padded_pitch(width);
  const PaddedTaps taps(folded);
  prefer_huge_pages(out);
  parallel(x.size[0] * height, threads, [&](Index begin, Index end, int part) {
    Differences differences(x, mean, std);
    Buffer<> rows(taps.pitch * pitch), pixel(taps.pitch);
    ChannelSums sums(outputs);
    for_each_band(begin, end, height, [&](Index image, Index first, Index last) {
      differences.start(image);
      for (Index y = first; y < last; ++y) {
        const int row_class = edge_class(y, height);
        differences.move_to(y);
        for (Index run = 0; run < width; run += kRun) {
          differences.lay_out(run);
          gemm<false>(outputs, std::min(kRun, width - run), taps.depth, taps.of(row_class, kInner),
                      {1, taps.pitch}, differences.values, kRun, rows + run, pitch);
          for_each_end(width, [&](Index i) {
            if (i < run || i >= run + kRun) return;
            filter_pixel(differences.values + (i - run), kRun,
                         taps.of(row_class, edge_class(i, width)), taps.depth, taps.pitch, pixel);
            for (Index o = 0; o < outputs; ++o) rows[o * pitch + i] = pixel[o];
          });
        }
        for (Index o = 0; o < outputs; ++o) {
          float* row = rows + o * pitch;
          if (bias) {
            const Vec shift = broadcast(*bias->at<float>(o));
            for (Index i = 0; i < width; i += kLanes) add_to(row + i, shift);
          }
          if (moments) add_row_sums(row, width, o, sums);
        }
        write(out, {image, 0, y, 0, outputs, width}, rows, planar(pitch));
      }
    });
    if (moments) sums.flush_to_moments(*moments, (end - begin) * width, part);
  });
}

void srm_conv_grad_taps(const Tensor& x, const Floats& mean, const Floats& std,
                        const OutputGradient& gradient, const Tensor& tap_parts, int threads) {
  constexpr Index kPixelsPerFlush = 1 << 15;  // float32 sums stay short
  const Index outputs = gradient.grad.size[1], height = x.size[2], width = x.size[3];
  parallel(x.size[0] * height, threads, [&](Index begin, Index end, int part) {
    Differences differences(x, mean, std);
    GradientReader read_gradient(gradient, width);
    PaddedTaps sums(x.size[1] * kTaps, outputs);
    Buffer<> grads(width * sums.pitch);
    Prefetcher ahead;
    Index pending = 0;
    const auto flush = [&] {
      for (int i = 0; i < 9; ++i) {
        for (Index k = 0; k < sums.depth; ++k) {
          double* target = tap_parts.at<double>(part, i / 3, i % 3, k);
          const float* source = sums.of(i / 3, i % 3) + k * sums.pitch;
          for (Index o = 0; o < outputs; ++o) target[o] += source[o];
        }
      }
      sums.values.clear(), pending = 0;
    };
    for_each_band(begin, end, height, [&](Index image, Index first, Index last) {
      differences.start(image);
      for (Index y = first; y < last; ++y) {
        differences.move_to(y);
        read_gradient(image, y, 0, width, grads);
        ahead.clear();
        ahead.add(gradient.grad, {image, 0, y + 1, 0, outputs, width}, 1);
        if (gradient.y) ahead.add(*gradient.y, {image, 0, y + 1, 0, outputs, width}, 1);
        for (Index run = 0; run < width; run += kRun) {
          ahead.step(ceil_div(width, kRun));
          differences.lay_out(run);
          const auto add_pixels = [&](Index from, Index to) {
            from = std::max(from, run), to = std::min(to, run + kRun);
            if (from >= to) return;
            gemm<true>(sums.depth, sums.pitch, to - from, differences.values + (from - run),
                       {kRun, 1}, grads + from * sums.pitch, sums.pitch,
                       sums.of(edge_class(y, height), edge_class(from, width)), sums.pitch);
          };
          add_pixels(1, width - 1);
          for_each_end(width, [&](Index i) { add_pixels(i, i + 1); });
        }
        if ((pending += width) >= kPixelsPerFlush) flush();
      }
    });
    flush();
  });
}

void srm_conv_grad_input(const OutputGradient& gradient, const Tensor& folded, const Tensor& grad_x,
                         int threads) {
  const Index outputs = gradient.grad.size[1], height = grad_x.size[2], width = grad_x.size[3];
  const PaddedTaps taps(folded);
  parallel(grad_x.size[0] * height, threads, [&](Index begin, Index end, int) {
    TapScatter<kRadius> scatter(grad_x, grad_x.size[1]);
    GradientReader read_gradient(gradient, width);
    const Index pitch = scatter.pitch;
    Buffer<> pixels(width * taps.pitch), planes(outputs * pitch);
    for_each_band(begin, end, height, [&](Index image, Index first, Index last) {
      scatter.run(image, 0, first, last, [&](Index y, float* sent) {
        const int row_class = edge_class(y, height);
        read_gradient(image, y, 0, width, pixels);
        copy_block(&pixels[0], interleaved(taps.pitch), &planes[0], planar(pitch),
                   {outputs, width});
        gemm<false>(taps.depth, width, outputs, taps.of(row_class, kInner), {taps.pitch, 1}, planes,
                    pitch, sent, pitch);
        for_each_end(width, [&](Index i) {
          const float* own = taps.of(row_class, edge_class(i, width));
          for (Index k = 0; k < taps.depth; ++k) {
            Vec sum = {};
            for (Index o = 0; o < taps.pitch; o += kLanes) {
              sum += load(own + k * taps.pitch + o) * load(pixels + i * taps.pitch + o);
            }
            sent[k * pitch + i] = sum_lanes(sum);
          }
        });
      });
    });
  });
}
