#include <cmath>
#include <limits>

#include "reference/kernels.hpp"
#include "reference/loops.hpp"

namespace twinfuse::reference {
namespace {

using enum core::Port;

// For each of the r * s taps of an output pixel's window, where its channels start in the image; -1 in
// padding.
void locate_taps(const core::Geometry& g, std::int64_t p, std::int64_t q, std::vector<std::int64_t>& taps) {
  taps.clear();
  for (std::int64_t r = 0; r < g.r; ++r) {
    for (std::int64_t s = 0; s < g.s; ++s) {
      const std::int64_t h = p * g.stride_h - g.pad_top + r * g.dilation_h;
      const std::int64_t w = q * g.stride_w - g.pad_left + s * g.dilation_w;
      taps.push_back(h >= 0 && h < g.h && w >= 0 && w < g.w ? (h * g.w + w) * g.c : -1);
    }
  }
}

// Calls body(where the output pixel's channels start, its taps) for each output pixel of image `n`.
template <class Body>
void for_each_window(const core::Geometry& g, std::int64_t n, const Body& body) {
  const std::int64_t height = g.p(), width = g.q();
  std::vector<std::int64_t> taps;
  for (std::int64_t p = 0; p < height; ++p) {
    for (std::int64_t q = 0; q < width; ++q) {
      locate_taps(g, p, q, taps);
      body(((n * height + p) * width + q) * g.c, taps);
    }
  }
}

}  // namespace

template <class T>
void max_pool(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  Scratch<T> storage;
  const T* const input = activated_input(call, storage);
  // In place of the result that the op does not have.
  const std::int64_t count = g.output_rows() * g.c;
  std::vector<T> values(call[kY] == nullptr ? count : 0);
  std::vector<std::uint8_t> places(call.op().mode == Mode::kEval ? count : 0);
  parallel_for(g.n, [&](std::int64_t n) {
    const T* const image = input + n * g.h * g.w * g.c;
    for_each_window(g, n, [&](std::int64_t at, const std::vector<std::int64_t>& taps) {
      const std::int64_t channels = g.c;
      T* const y = (values.empty() ? call[kY] : values.data()) + at;
      std::uint8_t* const argmax = (places.empty() ? call.bytes(kArgmax) : places.data()) + at;
      std::fill_n(y, channels, -std::numeric_limits<T>::infinity());
      std::fill_n(argmax, channels, 0);
      bool first = true;
      for (std::size_t tap = 0; tap < taps.size(); ++tap) {
        if (taps[tap] < 0) continue;
        const T* const x = image + taps[tap];
        for (std::int64_t c = 0; c < channels; ++c) {
          const bool better = first || x[c] > y[c] || std::isnan(x[c]);
          y[c] = better ? x[c] : y[c];
          argmax[c] = better ? static_cast<std::uint8_t>(tap) : argmax[c];
        }
        first = false;
      }
    });
  });
}

template <class T>
void unpool(const Call<T>& call, T* dx) {
  const core::Geometry& g = call.op().shape;
  const T* const dy = call[kDy];
  const std::uint8_t* const argmax = call.bytes(kArgmax);
  parallel_for(g.n, [&](std::int64_t n) {
    T* const image = dx + n * g.h * g.w * g.c;
    std::fill_n(image, g.h * g.w * g.c, T{0});
    for_each_window(g, n, [&](std::int64_t at, const std::vector<std::int64_t>& taps) {
      for (std::int64_t c = 0; c < g.c; ++c) {
        const std::size_t tap = argmax[at + c];
        if (tap < taps.size() && taps[tap] >= 0) image[taps[tap] + c] += dy[at + c];
      }
    });
  });
}

template <class T>
void max_pool_grad(const Call<T>& call) {
  unpool(call, call[kDx]);
}

template <class T>
void avg_pool(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  const core::Geometry one_image{.h = g.h, .w = g.w, .c = g.c};
  const auto pixels = static_cast<double>(g.h * g.w);
  Scratch<T> storage;
  const T* const input = activated_input(call, storage);
  const auto sums_of = [&](std::int64_t n) {
    const T* const image = input + n * g.h * g.w * g.c;
    return sum_by_channel(one_image, [=](std::int64_t i, std::int64_t) { return double{image[i]}; });
  };
  const bool relative = call.op().epilogue.relative && g.n > 0;
  const std::vector<double> first = relative ? sums_of(0) : std::vector<double>();
  parallel_for(g.n, [&](std::int64_t n) {
    const std::vector<double> sums = sums_of(n);
    for (std::int64_t c = 0; c < g.c; ++c)
      call[kY][n * g.c + c] = static_cast<T>((relative ? first[c] - sums[c] : sums[c]) / pixels);
  });
}

template <class T>
void avg_pool_grad(const Call<T>& call) {
  const core::Geometry& g = call.op().shape;
  const std::int64_t pixels = g.h * g.w;
  parallel_for(g.n, [&](std::int64_t n) {
    T* const image = call[kDx] + n * pixels * g.c;
    for (std::int64_t c = 0; c < g.c; ++c) image[c] = call[kDy][n * g.c + c] / static_cast<T>(pixels);
    for (std::int64_t pixel = 1; pixel < pixels; ++pixel) std::copy_n(image, g.c, image + pixel * g.c);
  });
}

TWINFUSE_INSTANTIATE(max_pool);
template void unpool(const Call<float>&, float*);
template void unpool(const Call<double>&, double*);
TWINFUSE_INSTANTIATE(max_pool_grad);
TWINFUSE_INSTANTIATE(avg_pool);
TWINFUSE_INSTANTIATE(avg_pool_grad);

}  // namespace twinfuse::reference
