// What three warps do to each tile of the source before the products read it. The padding stays zero.
#pragma once

#include "native/common/stages.cuh"
#include "native/conv/sm90/halo/tiles.cuh"
#include "native/conv/sm90/pipeline.cuh"

namespace twinfuse::native::hopper_halo {

inline constexpr int kPrologueWarps = 3;

// A thread keeps to one Pack of the panel, and to every twelfth pixel. It takes those in batches of eight, and each
// of a pixel's eight threads looks up one pixel of the batch.
template <class T>
class Prologue {
  using P = Pack<T, kVector>;
  using Wide = Pack<float, kVector>;
  static constexpr int kSlots = 32 * kPrologueWarps / 8, kBatch = 8;

 public:
  __device__ Prologue(const Convolution& conv, const Tile& tile, int plane, int panel)
      : conv_(conv),
        box_(conv.layout.source),
        tile_(tile),
        plane_(plane),
        pack_(panel * kPanel / kVector + threadIdx.x % 8),
        packs_(box_.channels / kVector),
        batches_((box_.pixels + kSlots * kBatch - 1) / (kSlots * kBatch)) {}

  // x * scale + bias, and the activation.
  __device__ __forceinline__ void normalize(Pipeline& sources) const {
    const core::Args& args = conv_.launch.args;
    const core::ActivationStage& activation = conv_.launch.op.prologue.activation;
    const Wide scale = constants(args[Port::kScale]), bias = constants(args[Port::kBias]);
    sources.change([&](Address stage) {
#pragma unroll 1
      for (int batch = 0; batch < batches_; ++batch) {
        const int found = look_up(batch);
        if (activation.function == Activation::kRelu) {
          P values[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) values[i] = load(stage, batch, i);
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            P result;
#pragma unroll
            for (int j = 0; j < kVector; j += 2) {
              result.values[j / 2] = narrow_relu<T>(fmaf(values[i][j], scale[j], bias[j]),
                                                    fmaf(values[i][j + 1], scale[j + 1], bias[j + 1]));
            }
            if (place(found, i) >= 0) result.store(pack_at(stage, batch, i), 0);
          }
          continue;
        }
#pragma unroll 1
        for (int i = 0; i < kBatch; ++i) {
          if (place(found, i) < 0) continue;
          const P x = P::load(pack_at(stage, batch, i), 0);
          float values[kVector];
#pragma unroll
          for (int j = 0; j < kVector; ++j) values[j] = fmaf(x[j], scale[j], bias[j]);
          activate_all(activation, values);
          P::of(values).store(pack_at(stage, batch, i), 0);
        }
      }
    });
  }

  // A batch norm's gradient. Its x comes straight from memory, a batch ahead. With `writes`, the tile's own
  // pixels also go to that op's dx.
  __device__ __forceinline__ void differentiate(Pipeline& sources, bool writes) const {
    const core::Args& args = conv_.norm;
    const Wide of_dy = constants(args[Port::kCoefDy]), of_x = constants(args[Port::kCoefX]),
               constant = constants(args[Port::kCoefBias]);
    P x[kBatch];
    const auto fetch = [&](int found, int i) {
      if (const int at = place(found, i); at >= 0) x[i] = P::load(args[Port::kX], at / 2 * packs_ + pack_);
    };
    int found = look_up(0);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) fetch(found, i);
    sources.change([&](Address stage) {
#pragma unroll 1
      for (int batch = 0; batch < batches_; ++batch) {
        const int done = found;
        found = look_up(batch + 1);
        P next = load(stage, batch, 0);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const P dy = next;
          if (i + 1 < kBatch) next = load(stage, batch, i + 1);
          const P result = P::of([&](int j) { return fmaf(dy[j], of_dy[j], fmaf(x[i][j], of_x[j], constant[j])); });
          fetch(found, i);
          const int at = place(done, i);
          if (at >= 0) result.store(pack_at(stage, batch, i), 0);
          if (at >= 0 && writes && at % 2 == 1) result.store(args[Port::kDx], at / 2 * packs_ + pack_);
        }
      }
    });
  }

 private:
  __device__ static int slot() { return threadIdx.x % kWarpgroup / 8; }

  __device__ Wide constants(const void* values) const { return Wide::load(values, min(pack_, packs_ - 1)); }

  __device__ static int pixel_of(int batch, int i) { return (batch * kBatch + i) * kSlots + slot(); }

  __device__ static P* pack_at(Address stage, int batch, int i) {
    return pointer_to<P>(stage + batch * kBatch * kSlots * kPanelRowBytes + swizzled(pixel_of(0, i), threadIdx.x % 8));
  }

  __device__ P load(Address stage, int batch, int i) const {
    return pixel_of(batch, i) < box_.pixels ? P::load(pack_at(stage, batch, i), 0) : P{};
  }

  // Twice the pixel's row, and one more if it is the tile's own.
  __device__ int look_up(int batch) const {
    const Tile::Pixel pixel = tile_.pixel(box_, plane_, pixel_of(batch, threadIdx.x % 8));
    return pixel.row < 0 ? -1 : 2 * pixel.row + int{pixel.own};
  }

  // That of this thread's i-th pixel. Negative if it has nothing there. The whole warp must ask.
  __device__ int place(int found, int i) const {
    const int at = __shfl_sync(~0U, found, i, 8);
    return pack_ < packs_ ? at : -1;
  }

  const Convolution& conv_;
  const Box& box_;
  const Tile& tile_;
  int plane_, pack_, packs_, batches_;
};

}  // namespace twinfuse::native::hopper_halo
