// Gives each tensor of an Executable its place in the saved buffer or the workspace.
#include <algorithm>

#include "runtime/executable.hpp"

namespace twinfuse::layers {

Executable::Layout Executable::lay_out_memory(bool single_backward, std::size_t least_bytes) const {
  const std::vector<std::size_t>& tensor_bytes = planned_.lowered.program.tensor_bytes;
  const auto split = static_cast<int>(forward_.end), end = static_cast<int>(backward_.end);
  std::map<TensorId, Lifetime> internal;
  std::vector<int> busy_until(tensor_bytes.size());  // An instruction uses its tensors until it is joined.
  for (int i = 0; i < end; ++i) {
    for (const auto& tensors : {reads_[i], writes_[i], std::vector{planned_.instructions[i].workspace}}) {
      for (const TensorId tensor : tensors) {
        if (tensor == kNoTensor) continue;
        busy_until[tensor] = std::max(busy_until[tensor], static_cast<int>(joins_[i]) - 1);
        internal.try_emplace(tensor, Lifetime{tensor_bytes[tensor], i}).first->second.last =
            busy_until[tensor];
      }
    }
  }

  // Parameters and their gradients always have room for a dense copy, and so does a gradient that an
  // instruction writes even when it is not wanted. Other activations get theirs beyond the dense workspace.
  Layout layout;
  std::vector<Lifetime> lifetimes;
  std::vector<Place*> places;
  std::vector<std::pair<const External*, Place*>> beyond;
  for (const Pass* pass : {&forward_, &backward_}) {
    std::vector<Place>& staging = pass == &forward_ ? layout.forward_staging : layout.backward_staging;
    staging.reserve(pass->externals.size());  // `places` and `beyond` point into it.
    for (const External& external : pass->externals) {
      Place* const place = &staging.emplace_back();
      internal.erase(external.tensor);
      if (external.first < 0) continue;
      if (external.slot.activation && (external.role != Role::kGradient || external.skippable)) {
        beyond.emplace_back(&external, place);
        continue;
      }
      const int last = pass == &backward_ ? busy_until[external.tensor] : external.last;
      lifetimes.push_back({external.slot.bytes(), external.first, last});
      places.push_back(place);
    }
  }
  layout.internals.reserve(internal.size());  // Likewise.
  for (auto [tensor, lifetime] : internal) {
    lifetime.saved = lifetime.first < split && lifetime.last >= split;
    if (lifetime.saved && !single_backward) lifetime.last = end;
    lifetimes.push_back(lifetime);
    places.push_back(&layout.internals.emplace_back(tensor, Place{}).second);
  }

  const MemoryMap map = map_memory(lifetimes);
  for (std::size_t i = 0; i < places.size(); ++i) *places[i] = map.places[i];
  layout.saved_bytes = map.saved_bytes;
  // An empty batch needs one zero to clear the gradients from.
  layout.any_bytes = layout.dense_bytes =
      end == 0 ? core::Device::kAlignment : std::max(map.workspace_bytes, least_bytes);
  std::size_t forward_end = layout.dense_bytes, backward_end = layout.dense_bytes;
  for (const auto& [external, place] : beyond) {
    std::size_t& next = external->first < split ? forward_end : backward_end;
    place->offset = std::exchange(next, next + core::aligned(external->slot.bytes()));
    layout.any_bytes = std::max(layout.any_bytes, next);
  }
  return layout;
}

}  // namespace twinfuse::layers
