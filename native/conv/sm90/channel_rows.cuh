// Epilogues and prologues for products that have a row for each channel, and a column for each pixel. A
// thread then has just two channels, so their constants and their sums take few registers.
#pragma once

#include "native/common/pivoted_sums.cuh"
#include "native/common/stages.cuh"
#include "native/conv/sm90/hopper.cuh"

namespace twinfuse::native::hopper {

// Among a warpgroup's 64. A thread's other channel comes eight later.
__device__ inline int own_channel() { return threadIdx.x % kWarpgroup / 32 * 16 + threadIdx.x % 32 / 4; }

// For Block's transposed load and store: this warp's channels, at the first 16 pixels of a panel.
__device__ inline int own_block_pixel() { return threadIdx.x % 32 / 16 * 8 + threadIdx.x % 8; }
__device__ inline int own_block_pack() { return threadIdx.x % kWarpgroup / 32 * 2 + threadIdx.x / 8 % 2; }
__device__ inline Address own_block(Address panel) {
  return panel + swizzled(own_block_pixel(), own_block_pack());
}

// The values of a per-channel port for this thread's channels. Zero for a port or a channel that is absent.
struct ChannelPair {
  __device__ ChannelPair(const Launch& launch, Port port, int first_channel, int channels) {
    const float* const all = launch.args.as<float>(port);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = first_channel + own_channel() + 8 * i;
      values[i] = all != nullptr && channel < channels ? all[channel] : 0;
    }
  }
  __device__ float operator[](int i) const { return values[i % 2]; }

  float values[2];
};

// Which of a warp's 16 x 64 elements count: those of pixels that exist, and that a mask lets pass.
class Gates {
 public:
  Gates() = default;

  // row_of(pixel) is that pixel's row in the tensor, or negative. `mask` may be null.
  template <class RowOf>
  __device__ __forceinline__ Gates(const RowOf& row_of, const void* mask, int first_channel, int channels) {
    const int first = first_channel + own_channel() / 16 * 16;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_of(threadIdx.x % 32 * 2 + i);
      halves_[i] = row < 0 ? 0 : 0xffffU;
      // In C++ the compiler would merge the two values at once, and so wait for the load.
      asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n@wanted ld.global.nc.u16 %0, [%2];\n}"
                   : "+r"(halves_[i])
                   : "r"(int{row >= 0 && mask != nullptr && first < channels}),
                     "l"(static_cast<const std::uint16_t*>(mask) + (1U * row * channels + first) / 16));
    }
  }

  // 16 bits for each of this thread's two pixels among the j-th eight. The whole warp must ask.
  __device__ std::uint32_t word(int j) const {
    return __shfl_sync(~0U, halves_[0] | halves_[1] << 16, 4 * j + threadIdx.x % 4);
  }

  // Bit i is for element i of this thread's part of a Block.
  struct OfBlock {
    std::uint32_t words[2];
    __device__ bool operator[](int i) const {
      return (words[i / 4] & 1U << (i / 2 % 2 * 8 + i % 2 * 16)) != 0;
    }
  };
  __device__ OfBlock of_block(int block) const {
    const int shift = threadIdx.x % 32 / 4;
    return {{word(2 * block) >> shift, word(2 * block + 1) >> shift}};
  }

 private:
  std::uint32_t halves_[2] = {};  // Apart, so that nothing waits for the mask before it is needed.
};

// Two sums for each of a thread's channels, within one tile. None of what follows uses f64 before its last
// tile: that runs on the tensor cores, and so would wait for the other warpgroup's products.
class TileSums {
 public:
  __device__ __forceinline__ void add(int i, float value, float factor) {
    sums_[i % 2] = {sums_[i % 2].x + value, fmaf(value, factor, sums_[i % 2].y)};
  }

  // Starts the next tile. Returns the sums of a channel's four threads: the first channel's in the even ones.
  __device__ __forceinline__ float2 take() {
    const float2 half{fold(sums_[0].x, sums_[1].x, 1), fold(sums_[0].y, sums_[1].y, 1)};
    sums_[0] = sums_[1] = {};
    return {half.x + __shfl_xor_sync(~0U, half.x, 2), half.y + __shfl_xor_sync(~0U, half.y, 2)};
  }

  // For the channel that take() gives this thread, into one row of a workspace of [parts, channels].
  __device__ static void store(double2 total, void* workspace, int part, ChannelRange range) {
    const int channel = range.first + own_channel() + threadIdx.x % 2 * 8;
    if (channel < range.end && threadIdx.x % 4 < 2)
      static_cast<double2*>(workspace)[part * range.all + channel] = total;
  }

 private:
  float2 sums_[2] = {};
};

// The statistics of values as they are stored. Each tile is summed about the mean of its first Block, and
// then merged with the others by its mean and its squared distances from that.
template <class T>
class ChannelStatistics {
 public:
  // counts[i] says whether element i does. The first pixel alone would be a poor pivot where it is an
  // outlier.
  template <class Counts>
  __device__ __forceinline__ void begin_tile(const Block& first, const Counts& counts) {
#pragma unroll
    for (int i = 0; i < 2; ++i) pivots_[i] = widen<T>(__shfl_sync(~0U, first.pairs[i], 0, 4)).x;
    float sums[3] = {};  // Of each channel, and the count.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (counts[i]) sums[i / 2 % 2] += first.element<T>(i) - pivots_[i / 2 % 2];
      if (counts[i] && i / 2 % 2 == 0) sums[2] += 1;
    }
#pragma unroll
    for (int i = 0; i < 6; ++i) sums[i % 3] += __shfl_xor_sync(~0U, sums[i % 3], 1 + i / 3);
#pragma unroll
    for (int i = 0; i < 2; ++i) pivots_[i] += __fdividef(sums[i], sums[2]);
  }

  template <class Counts>
  __device__ __forceinline__ void add(const Block& values, const Counts& counts) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float offset = values.element<T>(i) - pivots_[i / 2 % 2];
      if (counts[i]) tile_.add(i / 2, offset, offset);
    }
  }

  // A tile has at least one pixel.
  __device__ __forceinline__ void end_tile(int pixels) {
    const float2 sums = tile_.take();
    const float pivot = threadIdx.x % 2 == 0 ? pivots_[0] : pivots_[1], size = static_cast<float>(pixels);
    if (count_ == 0) base_ = pivot;
    const float offset = sums.x / size, distance = (pivot - base_) + offset - mean_;
    const float moved = distance * (size / static_cast<float>(count_ + pixels));
    squares_ += fmaf(distance * moved, static_cast<float>(count_), fmaf(-offset, sums.x, sums.y));
    mean_ += moved;
    count_ += pixels;
  }

  // As sums of y and y^2.
  __device__ void store(void* workspace, int part, ChannelRange range) const {
    const double mean = double{base_} + mean_;
    TileSums::store({count_ * mean, count_ * mean * mean + squares_}, workspace, part, range);
  }

 private:
  TileSums tile_;
  float pivots_[2];
  float base_ = 0, mean_ = 0, squares_ = 0;  // The mean is relative to the base, which is the first pivot.
  int count_ = 0;
};

// kNone also serves a mask. kGeneral is for sums after any activation but a ReLU.
enum class GradientSums { kNone, kRelu, kGeneral };

inline GradientSums gradient_sums_of(const core::Op& op) {
  if (!op.epilogue.bn_sums) return GradientSums::kNone;
  return op.activation().is_relu_or_none() ? GradientSums::kRelu : GradientSums::kGeneral;
}

// A data gradient's gate, and a batch norm's sums of the result as it is stored.
template <class T, GradientSums kSums>
class ChannelGradient {
 public:
  __device__ ChannelGradient(const Launch& launch, int first_channel)
      : op_(launch.op),
        mean_(launch, Port::kMean, first_channel, op_.shape.c),
        scale_(launch, Port::kGamma, first_channel, op_.shape.c),
        beta_(launch, Port::kBeta, first_channel, op_.shape.c) {
    const ChannelPair invstd(launch, Port::kInvStd, first_channel, op_.shape.c);
    const bool recomputes = op_.gate() == core::Gate::kRecompute;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scale_.values[i] = recomputes ? scale_[i] * invstd[i] : 0;
      beta_.values[i] = recomputes ? beta_[i] : 1;
    }
  }

  template <class Passes>
  __device__ __forceinline__ Block finish(const float* sums, const Block& x, const Passes& passes) {
    float g[8], offsets[8], u[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      offsets[i] = x.element<T>(i) - mean_[i / 2];
      u[i] = fmaf(offsets[i], scale_[i / 2], beta_[i / 2]);
      g[i] = sums[i];
    }
    if constexpr (kSums == GradientSums::kGeneral)
      chain_all(op_.activation().with(core::Gate::kRecompute), u, 0, g);
#pragma unroll
    for (int i = 0; i < 8; ++i) g[i] = passes[i] && !(kSums == GradientSums::kRelu && u[i] <= 0) ? g[i] : 0;
    const Block stored = Block::of<T>(g);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kSums != GradientSums::kNone && passes[i]) tile_.add(i / 2, stored.element<T>(i), offsets[i]);
    }
    return stored;
  }

  __device__ __forceinline__ void end_tile() {
    const float2 sums = tile_.take();
    totals_ = {totals_.x + sums.x, totals_.y + sums.y};
  }

  __device__ void store(void* workspace, int part, ChannelRange range) const {
    TileSums::store({totals_.x, totals_.y}, workspace, part, range);
  }

 private:
  TileSums tile_;
  float2 totals_ = {};
  const core::Op& op_;
  ChannelPair mean_, scale_, beta_;
};

// A weight gradient's x, as the left factor of a product: 64 pixels, with the prologue if the op has one.
template <class T>
class ChannelPrologue {
 public:
  __device__ ChannelPrologue(const Launch& launch, int first_channel)
      : op_(launch.op),
        scale_(launch, Port::kScale, first_channel, op_.shape.c),
        bias_(launch, Port::kBias, first_channel, op_.shape.c) {}

  // A pixel with a negative row_of(pixel) becomes zero.
  template <class RowOf>
  __device__ __forceinline__ void apply(Block (&blocks)[4], const RowOf& row_of) const {
    if (!op_.prologue.affine) return;
    const Gates gates(row_of, nullptr, 0, 0);
    if (op_.prologue.activation.function == Activation::kRelu) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        std::uint32_t& pair = blocks[i / 4].pairs[i % 4];
        const float2 x = widen<T>(pair);
        pair = narrow_relu<T>(fmaf(x.x, scale_[i], bias_[i]), fmaf(x.y, scale_[i], bias_[i]));
      }
    } else {
#pragma unroll 1
      for (int turn = 0; turn < 4;
           ++turn) {  // The blocks take turns in the first place, which keeps the code short.
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = fmaf(blocks[0].element<T>(i), scale_[i / 2], bias_[i / 2]);
        activate_all(op_.prologue.activation, values);
#pragma unroll
        for (int i = 0; i < 3; ++i) blocks[i] = blocks[i + 1];
        blocks[3] = Block::of<T>(values);
      }
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const std::uint32_t word = gates.word(j);
      blocks[j / 2].pairs[j % 2 * 2] &= word;
      blocks[j / 2].pairs[j % 2 * 2 + 1] &= word;
    }
  }

 private:
  const core::Op& op_;
  ChannelPair scale_, bias_;
};

}  // namespace twinfuse::native::hopper
