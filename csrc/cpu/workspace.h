// Threads, and the scratch memory that each of them owns.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <exception>
#include <memory>
#include <vector>

#include "tensor.h"

// Set in a forked child, where OpenMP would wait for ever on its parent's threads.
inline bool forked = false;

// Calls body(begin, end, part) on `parts` even shares of [0, count). The shares do not depend on
// timing, so sums kept per part repeat bit for bit.
template <class Body>
void parallel(Index count, int parts, Body body) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(static) num_threads(parts) if (parts > 1 && count > 1 && !forked)
  for (int part = 0; part < parts; ++part) {
    const Index begin = count * part / parts, end = count * (part + 1) / parts;
    try {
      if (begin < end) body(begin, end, part);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Cuts a share of rows, numbered through all images, into body(image, first_row, end_row).
template <class Body>
void for_each_band(Index begin, Index end, Index height, Body body) {
  for (Index image = begin / height; image * height < end; ++image) {
    body(image, std::max<Index>(begin - image * height, 0), std::min(end - image * height, height));
  }
}

// A large output is fresh from the system on every call, and faulting it in 4 KiB at a time costs
// more than the kernel. This is only advice: without huge pages, nothing changes.
inline void prefer_huge_pages(const Tensor& dense) {
  constexpr Index kHugePage = 2 << 20;
  dense.visit([&](auto* data) {
    const Index count = dense.size[0] * dense.size[1] * dense.size[2] * dense.size[3];
    const Index begin = round_up(Index(data), kHugePage);
    const Index end = Index(data + count) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  });
}

// Zeroed memory, aligned for any vector.
template <class T = float>
class Buffer {
 public:
  explicit Buffer(Index count)
      : bytes_(round_up(count * sizeof(T) + 1, 128)),
        data_(static_cast<T*>(std::aligned_alloc(128, bytes_)), std::free) {
    if (!data_) throw std::bad_alloc();
    clear();
  }
  void clear() { std::memset(static_cast<void*>(data_.get()), 0, bytes_); }
  operator T*() const { return data_.get(); }

 private:
  Index bytes_;
  std::unique_ptr<T, void (*)(void*)> data_;
};

// The rows that a filter sliding down an image needs, each staged once.
class RowWindow {
 public:
  RowWindow(Index rows, Index row_size)
      : row_size_(row_size), held_(rows, kNone), data_(rows * row_size) {}

  void forget() { std::fill(held_.begin(), held_.end(), kNone); }

  // Row y >= -rows, which stage(y, row) fills unless the window holds it already.
  template <class Stage>
  float* get(Index y, Stage&& stage) {
    const Index rows = held_.size(), slot = (y + rows) % rows;
    float* row = data_ + slot * row_size_;
    if (held_[slot] != y) stage(y, row);
    held_[slot] = y;
    return row;
  }

 private:
  static constexpr Index kNone = INT64_MIN;
  Index row_size_;
  std::vector<Index> held_;
  Buffer<> data_;
};
