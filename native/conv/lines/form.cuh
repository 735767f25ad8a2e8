// What each tap of the filter reads, in each Form.
#pragma once

#include "native/conv/lines/layout.hpp"

namespace twinfuse::native::lines {

// Along one axis.
struct Reach {
  int shift;  // Into a window of three pixels.
  int source_phase = 0, target_phase = 0;
};

// A data gradient's filter counts as flipped. A weight gradient goes forward, with dy as its target.
template <Form kForm, bool kDataGrad>
struct Taps {
  static constexpr bool kBackward = kDataGrad, kFolded = kForm == Form::kFolded;
  static constexpr bool kIsPlainForward = kForm == Form::kPlain && !kDataGrad;
  static constexpr int kMeetings = kForm == Form::kDense ? 2 : 1;  // Meeting m joins bundles b and b ^ m.
  static constexpr int kStride = kForm == Form::kStrided ? 2 : 1;
  static constexpr int kSourceStride = kBackward ? 1 : kStride, kTargetStride = kBackward ? kStride : 1;
  static constexpr int kSourcePlanes = kSourceStride * kSourceStride,
                       kTargetPlanes = kTargetStride * kTargetStride;

  __device__ static constexpr Reach down(int r) {
    if (kForm != Form::kStrided) return {r};
    return kBackward ? Reach{r == 2 ? 2 : 1, 0, r != 1} : Reach{r == 0 ? 0 : 1, r != 1, 0};
  }

  // These two are for one bundle of the target.
  __device__ static constexpr Reach across(int s, int bundle) {
    return kFolded ? Reach{(bundle + s + 1) / 2} : down(s);
  }
  __device__ static constexpr int source_bundle(int s, int bundle) {
    return kFolded ? (bundle + s + 1) % 2 : bundle;
  }
};

// Calls use(Taps). Forward, `form` must not be kDense.
template <bool kBackward, class Use>
void with_taps(Form form, const Use& use) {
  if (form == Form::kStrided) return use(Taps<Form::kStrided, kBackward>{});
  if (form == Form::kFolded) return use(Taps<Form::kFolded, kBackward>{});
  if constexpr (kBackward) {
    if (form == Form::kDense) return use(Taps<Form::kDense, true>{});
  }
  use(Taps<Form::kPlain, kBackward>{});
}

}  // namespace twinfuse::native::lines
