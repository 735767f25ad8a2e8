// What both depthwise kernels do with strips: find them, and load their rows.
#pragma once

#include "native/common/channel_sums.cuh"
#include "native/common/stages.cuh"
#include "native/conv/depthwise/layout.hpp"

namespace twinfuse::native::depthwise {

// The constants of one kernel.
template <class T, int kFilterSize, int kFilterStride, bool kBackward>
struct Form {
  static constexpr int kSize = kFilterSize, kStride = kFilterStride, kChannels = channels_of_thread(kSize),
                       kColumns = strip_columns(kStride, kBackward),
                       kResident = resident_blocks(kSize, kStride, kBackward),
                       kDepth = (kSize + kStride - 1) / kStride;  // The rows of y that a row of x is in.
  using Scalar = T;
  using Word = Pack<T, 2>;  // A lone channel is the low half. As 16 bits, two loads would share a register.
  using Wide = Pack<float, kChannels>;
  using Filter = float[kSize][kSize][kChannels];

  __device__ static Word rounded(const float* values) {
    return Word::of([&](int i) { return i < kChannels ? values[i] : 0; });
  }
};

// Calls `body` with a value of the Form that suits the op.
template <bool kBackward, class Body>
void with_form(const core::Op& op, const Body& body) {
  const auto with_window = [&]<class T>(T /*none*/) {
    const bool strided = op.shape.stride_h == 2;
    if (op.shape.r == 3) return strided ? body(Form<T, 3, 2, kBackward>{}) : body(Form<T, 3, 1, kBackward>{});
    if (op.shape.r == 5) return strided ? body(Form<T, 5, 2, kBackward>{}) : body(Form<T, 5, 1, kBackward>{});
    body(Form<T, 7, 1, kBackward>{});
  };
  if (op.dtype == DType::kF16) return with_window(__half{});
  with_window(__nv_bfloat16{});
}

struct Strips : Columns {
  explicit Strips(const Layout& of) : Columns(of.packs, of.lanes), layout(of) {
    slots = kBlockThreads / of.lanes;
  }

  gpu::Grid grid() const { return {dim3(layout.parts, blocks_across()), kBlockThreads}; }

  // Calls body(image, top, bottom, left) for each of this thread's strips.
  template <int kColumns, class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll 1
    for (unsigned strip = blockIdx.x * slots + slot(); strip < layout.strips; strip += gridDim.x * slots) {
      unsigned image = strip;
      const int left = layout.left + layout.strips_across.take_remainder(image) * kColumns,
                top = layout.top + layout.strips_down.take_remainder(image) * layout.strip_rows;
      body(image, top, min(top + layout.strip_rows, layout.height), left);
    }
  }

  Layout layout;
};

// `kCount` neighbouring columns of one image, for one thread's channels. Some may lie outside it.
template <class F, int kCount>
class Rows {
  using Word = typename F::Word;
  static constexpr int kBytes = 2 * F::kChannels;

 public:
  using Words = Word[kCount];
  using Values = float[kCount * F::kChannels];

  __device__ Rows(const Columns& columns, unsigned image, int height, int width, int left)
      : packs_(columns.packs),
        width_(width),
        start_((image * height * width + left) * columns.packs + columns.pack()),
        columns_(below(width - left) & ~below(-left)) {
    asm volatile("" : "+r"(start_), "+r"(columns_));  // Or the compiler works them out again in each row.
  }

  __device__ bool has_column(int column) const { return (columns_ >> column & 1U) != 0; }
  __device__ int columns() const { return __popc(columns_); }

  // Columns outside the image keep their values.
  __device__ __forceinline__ void load(void* tensor, int row, Words& to) const {
    for_each_column(tensor, row, [&](int j, std::uint64_t address) {
      if constexpr (kBytes == 4) {
        asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(to[j].values[0]) : "l"(address));
      } else {
        asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(to[j].values[0]) : "l"(address));
      }
    });
  }

  __device__ __forceinline__ void store(void* tensor, int row, const Words& from) const {
    for_each_column(tensor, row, [&](int j, std::uint64_t address) {
      if constexpr (kBytes == 4) {
        asm volatile("st.global.u32 [%1], %0;" ::"r"(from[j].values[0]), "l"(address));
      } else {
        asm volatile("st.global.u16 [%1], %0;" ::"r"(from[j].values[0]), "l"(address));
      }
    });
  }

  __device__ __forceinline__ static void widen(const Words& words, Values& values) {
#pragma unroll
    for (int i = 0; i < kCount * F::kChannels; ++i) values[i] = words[i / F::kChannels][i % F::kChannels];
  }

  // With one branch on the activation for the whole row. The padding stays zero.
  __device__ __forceinline__ void apply_prologue(const core::ActivationStage& stage,
                                                 const typename F::Wide& scale, const typename F::Wide& bias,
                                                 Values& values) const {
#pragma unroll
    for (int i = 0; i < kCount * F::kChannels; ++i)
      values[i] = fmaf(values[i], scale[i % F::kChannels], bias[i % F::kChannels]);
    activate_all(stage, values);
    Words words;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const Word result = F::rounded(values + j * F::kChannels);
      words[j] = has_column(j) ? result : Word{};
    }
    widen(words, values);
  }

 private:
  __device__ static unsigned below(int column) { return (1U << min(max(column, 0), kCount)) - 1; }

  // Calls body(column, address) for those in the image. Left to the compiler, an address takes five
  // instructions.
  template <class Body>
  __device__ __forceinline__ void for_each_column(void* tensor, int row, const Body& body) const {
    const std::int64_t first = static_cast<int>(start_ + row * width_ * packs_);
    std::uint64_t address = reinterpret_cast<std::uint64_t>(tensor) + first * kBytes;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (j > 0) asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(packs_), "n"(kBytes));
      if (has_column(j)) body(j, address);
    }
  }

  unsigned packs_, width_, start_, columns_;
};

// Zeros if the op has no such port.
template <class F>
__device__ typename F::Wide channel_values(const Launch& launch, Port port, const Columns& columns) {
  return launch.args[port] == nullptr ? typename F::Wide{} : F::Wide::load(launch.args[port], columns.pack());
}

template <class F>
__device__ __forceinline__ void load_filter(const Launch& launch, const Columns& columns,
                                            typename F::Filter& filter) {
  constexpr int kTaps = F::kSize * F::kSize;
  const auto* const weights = launch.args.as<typename F::Scalar>(Port::kW);
#pragma unroll
  for (int i = 0; i < F::kChannels * kTaps; ++i) {
    filter[i % kTaps / F::kSize][i % F::kSize][i / kTaps] =
        weights == nullptr ? 0 : static_cast<float>(weights[columns.pack() * F::kChannels * kTaps + i]);
  }
}

}  // namespace twinfuse::native::depthwise
