// What three warps do to a tile before the products read it. The padding stays zero.
#pragma once

#include "native/common/producers.cuh"
#include "native/common/stages.cuh"
#include "native/conv/sm90/halo/tiles.cuh"
#include "native/conv/sm90/pipeline.cuh"

namespace twinfuse::native::hopper_halo {

// A thread keeps to one Pack of a panel, and to every twelfth pixel. It takes those in batches of eight, and
// each of a pixel's eight threads looks up one pixel of the batch.
template <class T>
class PanelWalk {
 protected:
  using P = Pack<T, kVector>;
  using Wide = Pack<float, kVector>;
  static constexpr int kBatch = 8, kSlots = kPrologueBatch / kBatch;

  __device__ PanelWalk(const Box& box, ChannelRange panel)
      : box_(box),
        pack_(panel.first / kVector + threadIdx.x % 8),
        packs_(box.channels / kVector),
        exists_(pack_ < panel.end / kVector) {}

  __device__ Wide constants(const void* values) const { return Wide::load(values, min(pack_, packs_ - 1)); }

  // Calls body(offset, bits, pixel). Bit i says whether the thread's i-th Pack exists; `pixel` is the one
  // that this lane has looked up.
  template <class Body>
  __device__ __forceinline__ void for_each_batch(const Tile& tile, int plane, const Body& body) const {
#pragma unroll 1
    for (int first = 0; first < box_.pixels; first += kPrologueBatch) {
      const Tile::Pixel pixel = tile.pixel(box_, plane, first + threadIdx.x % 8 * kSlots + slot());
      const unsigned bits = __ballot_sync(~0U, pixel.row >= 0) >> (threadIdx.x & 24);
      body(first * kPanelRowBytes, exists_ ? bits : 0, pixel);
    }
  }

  __device__ static bool has(unsigned bits, int i) { return (bits & 1U << i) != 0; }
  __device__ static Address pack_at(Address batch, int i) {
    return batch + swizzled(i % 2 * kSlots + slot(), threadIdx.x % 8) + i / 2 * 2 * kSlots * kPanelRowBytes;
  }
  template <int kCount>
  __device__ __forceinline__ static void load(P (&to)[kCount], Address batch, unsigned bits, int first = 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      to[i] = has(bits, first + i) ? P::load(pointer_to<P>(pack_at(batch, first + i)), 0) : P{};
  }

  const Box& box_;
  int pack_, packs_;
  bool exists_;

 private:
  __device__ static int slot() { return threadIdx.x % kWarpgroup / 8; }
};

// x * scale + bias, and the activation.
template <class T>
class NormPrologue : PanelWalk<T> {
  using Walk = PanelWalk<T>;
  using typename Walk::P, Walk::kBatch, Walk::has, Walk::pack_at;

 public:
  __device__ NormPrologue(const Launch& launch, const Box& box, ChannelRange panel)
      : Walk(box, panel),
        activation_(launch.op.prologue.activation),
        scale_(this->constants(launch.args[Port::kScale])),
        bias_(this->constants(launch.args[Port::kBias])) {}

  __device__ __forceinline__ void apply(Address x, const Tile& tile, int plane) const {
    this->for_each_batch(tile, plane, [&](int offset, unsigned bits, Tile::Pixel /*pixel*/) {
      if (activation_.function == Activation::kRelu) return rectify(x + offset, bits);
#pragma unroll 1
      for (int i = 0; i < kBatch; i += kFew)
        activate(x + offset + i * Walk::kSlots * kPanelRowBytes, bits >> i);
    });
  }

 private:
  static constexpr int kFew = 2;  // With more, the loops around it spill, also for a ReLU.

  __device__ __forceinline__ void rectify(Address batch, unsigned bits) const {
    P x[kBatch];
    this->load(x, batch, bits);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      P result;
#pragma unroll
      for (int j = 0; j < kVector; j += 2) {
        result.values[j / 2] = narrow_relu<T>(fmaf(x[i][j], scale_[j], bias_[j]),
                                              fmaf(x[i][j + 1], scale_[j + 1], bias_[j + 1]));
      }
      store_if(has(bits, i), pack_at(batch, i), result.values);
    }
  }

  __device__ __forceinline__ void activate(Address batch, unsigned bits) const {
    P x[kFew];
    this->load(x, batch, bits);
    float values[kFew * kVector];
#pragma unroll
    for (int i = 0; i < kFew * kVector; ++i)
      values[i] = fmaf(x[i / kVector][i % kVector], scale_[i % kVector], bias_[i % kVector]);
    activate_all(activation_, values);
#pragma unroll
    for (int i = 0; i < kFew; ++i) {
      const P result = P::of([&](int j) { return values[i * kVector + j]; });
      store_if(has(bits, i), pack_at(batch, i), result.values);
    }
  }

  const core::ActivationStage& activation_;
  typename Walk::Wide scale_, bias_;
};

// A kBnApply, in the place of its dy.
template <class T>
class GradientPrologue : PanelWalk<T> {
  using Walk = PanelWalk<T>;
  using typename Walk::P, Walk::kBatch, Walk::has, Walk::pack_at;

 public:
  __device__ GradientPrologue(const Producer& norm, const Box& box, ChannelRange panel)
      : Walk(box, panel), dx_(norm.result), apply_(norm, min(this->pack_, this->packs_ - 1)) {}

  // With `writes`, the tile's own pixels also go to that op's dx, if it is wanted.
  __device__ __forceinline__ void apply(Address dy, Address x, const Tile& tile, int plane,
                                        bool writes) const {
    this->for_each_batch(tile, plane, [&](int offset, unsigned bits, Tile::Pixel pixel) {
      constexpr int kFew = 4;
#pragma unroll
      for (int first = 0; first < kBatch; first += kFew) {
        P gradients[kFew], inputs[kFew];
        int rows[kFew];
        this->load(gradients, dy + offset, bits, first);
        this->load(inputs, x + offset, bits, first);
#pragma unroll
        for (int i = 0; i < kFew; ++i)
          rows[i] = __shfl_sync(~0U, writes && dx_ != nullptr && pixel.own ? pixel.row : -1, first + i, 8);
#pragma unroll
        for (int i = 0; i < kFew; ++i) {
          const P result = apply_(gradients[i], inputs[i]);
          store_if(has(bits, first + i), pack_at(dy + offset, first + i), result.values);
          if (has(bits, first + i) && rows[i] >= 0) result.store(dx_, rows[i] * this->packs_ + this->pack_);
        }
      }
    });
  }

 private:
  void* dx_;
  BnApply<P> apply_;
};

}  // namespace twinfuse::native::hopper_halo
