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
    column_ = thread % 8;
    pack_ = (first_channel + panel * kPanel) / kVector + column_;
    if (pack_ >= packs_ || slot_ >= slots_) slot_ = kIdle;
    pack_ = min(pack_, packs_ - 1);
  }

  __device__ int pack() const { return pack_; }
  // True for one thread of each Pack.
  __device__ bool is_first() const { return slot_ == 0; }

  // The rows of the tensor that the panels have. What lies beyond them stays zero.
  struct Rows {
    int first, count;
  };

  // Replaces each Pack with change(itself, the one at its place in `others`). With a `result`, that tensor
  // gets them too.
  template <class Change>
  __device__ __forceinline__ void apply(const Change& change, Address panels, Address others, Rows rows,
                                        void* result) const {
#pragma unroll 1
    for (int row = slot_; row < rows.count; row += 2 * slots_) {
      const bool both = row + slots_ < rows.count;
      const int at[] = {offset_ + swizzled(row, column_),
                        offset_ + swizzled(both ? row + slots_ : row, column_)};
      P own[2], other[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        own[i] = P::load(pointer_to<P>(panels + at[i]), 0);
        if (Change::kReadsX) other[i] = P::load(pointer_to<P>(others + at[i]), 0);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) own[i] = change(own[i], other[i]);
#pragma unroll
      for (int i = 0; i < 2; ++i) own[i].store(pointer_to<P>(panels + at[i]), 0);
      if (result == nullptr) continue;
      const unsigned place = (rows.first + row) * packs_ + pack_;
      own[0].store(result, place);
      if (both) own[1].store(result, place + slots_ * packs_);
    }
  }

 private:
  static constexpr int kIdle = 1 << 20;

  int slots_, slot_, packs_, pack_, column_, offset_;
};

}  // namespace twinfuse::native::hopper
