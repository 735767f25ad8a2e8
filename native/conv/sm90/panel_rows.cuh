// Changing panels in place before products read them, where their rows are neighbours in a tensor.
#pragma once

#include "native/common/producers.cuh"
#include "native/conv/sm90/hopper.cuh"

namespace twinfuse::native::hopper {

// Some threads' share of a few panels that follow one another. Each keeps to one Pack of one panel.
template <class T>
class PanelRows {
 public:
  using P = Pack<T, kVector>;

  // `thread` is this one's number among `threads`.
  __device__ PanelRows(int thread, int threads, int panels, int first_channel, int channels,
                       int panel_bytes = kPanelBytes)
      : slots_(threads / 8 / panels), slot_(thread / 8 / panels), packs_(channels / kVector) {
    const int panel = thread / 8 % panels;
    offset_ = panel * panel_bytes;
    pack_ = (first_channel + panel * kPanel) / kVector + thread % 8;
    if (pack_ >= packs_ || slot_ >= slots_) slot_ = kIdle;
    pack_ = min(pack_, packs_ - 1);
  }

  __device__ int pack() const { return pack_; }

  // The rows of the tensor that the panels have. What lies beyond them stays zero.
  struct Rows {
    int first, count;
  };

  // Replaces each Pack with change(itself, the one at its place in `others`). With a `result`, that tensor
  // gets them too.
  template <class Change>
  __device__ __forceinline__ void apply(const Change& change, Address panels, Address others, Rows rows,
                                        void* result) const {
    constexpr int kBatch = 2;
#pragma unroll 1
    for (int first = slot_; first < rows.count; first += kBatch * slots_) {
      P own[kBatch], other[kBatch] = {};
      int at[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        at[i] = offset_ + swizzled(has(first, i, rows) ? first + i * slots_ : first, threadIdx.x % 8);
        own[i] = P::load(pointer_to<P>(panels + at[i]), 0);
        if (Change::kReadsX) other[i] = P::load(pointer_to<P>(others + at[i]), 0);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        own[i] = change(own[i], other[i]);
        store_if(has(first, i, rows), panels + at[i], own[i].values);
      }
#pragma unroll
      for (int i = 0; i < kBatch && result != nullptr; ++i) {
        if (has(first, i, rows)) own[i].store(result, (rows.first + first + i * slots_) * packs_ + pack_);
      }
    }
  }

  // Of all the blocks that change the same rows, one `writes`.
  __device__ __forceinline__ void apply_bn(const Producer& producer, Address dy, Address x, Rows rows,
                                           bool writes) const {
    apply(BnApply<P>(producer, pack_), dy, x, rows, writes ? producer.result : nullptr);
  }
  __device__ __forceinline__ void apply_tail(const Producer& producer, Address x, Rows rows,
                                             bool writes) const {
    apply(PivotedTail<P>(producer, pack_, writes && rows.first == 0 && slot_ == 0), x, 0, rows,
          writes ? producer.result : nullptr);
  }

 private:
  static constexpr int kIdle = 1 << 20;

  __device__ bool has(int first, int i, Rows rows) const { return i == 0 || first + i * slots_ < rows.count; }

  int slots_, slot_, packs_, pack_, offset_;
};

}  // namespace twinfuse::native::hopper
