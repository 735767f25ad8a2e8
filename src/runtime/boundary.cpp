#include "runtime/boundary.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"

namespace twinfuse::layers {
namespace {

using core::require;
using core::shape_text;

std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

Shape strides_of(const TensorView& view) {
  if (!view.strides.empty()) return view.strides;
  Shape strides(view.shape.size(), 1);
  for (std::size_t axis = strides.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * view.shape[axis];
  return strides;
}

void require_usable(std::string_view name, const void* data, std::size_t alignment, core::Device& device) {
  require(data != nullptr, "The pointer of ", name, " is null.");
  require(address(data) % alignment == 0, "The pointer of ", name, " is not aligned to ", alignment,
          " bytes.");
  const std::string foreign = device.foreign_memory(data);
  if (!foreign.empty()) {
    core::fail(ErrorCode::kInvalidArgument, "The pointer of ", name, " is to ", foreign,
               ", but the layer runs on ", device.description(), ". Copy it there first.");
  }
}

}  // namespace

TensorView checked_view(const Slot& slot, const TensorView& view, bool written, core::Device& device) {
  const Shape& shape = slot.dense.shape;
  require(view.data != nullptr || !view.shape.empty(), "The tensor ", slot.name, " was not given.");
  const bool flat =
      slot.activation && shape[1] == 1 && shape[2] == 1 && view.shape == Shape{shape[0], shape[3]};
  if (view.shape != shape && !flat) {
    core::fail(ErrorCode::kInvalidArgument, "The tensor ", slot.name, " has shape ", shape_text(view.shape),
               ", but the plan takes ", shape_text(shape),
               slot.activation ? ", in the order N, H, W, C." : ".", slot.advice);
  }
  require(slot.activation ? view.dtype == slot.dense.dtype : core::is_floating(view.dtype), "The tensor ",
          slot.name, " is ", to_string(view.dtype), ", but the plan takes ",
          slot.activation ? to_string(slot.dense.dtype) : "a floating type", ".");
  require(view.strides.empty() || view.strides.size() == view.shape.size(), "The tensor ", slot.name, " has ",
          view.strides.size(), " strides for its ", view.shape.size(), " dimensions.");
  TensorView result{view.data, view.dtype, shape, strides_of(view)};
  if (flat) result.strides = {result.strides[0], 0, 0, result.strides[1]};
  if (element_count(shape) == 0) return result;

  require_usable(slot.name, view.data, size_of(view.dtype), device);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    require(!written || shape[axis] == 1 || result.strides[axis] != 0, "The tensor ", slot.name,
            " is written, so it cannot have a stride of 0.");
  }
  return result;
}

void check_buffer(const char* name, const BufferView& buffer, std::size_t bytes, core::Device& device) {
  require(buffer.bytes >= bytes, "The ", name, " has ", buffer.bytes, " bytes, but the plan needs ", bytes,
          ".");
  if (bytes > 0)
    require_usable(std::string("the ") + name, buffer.data, device.is_gpu() ? core::Device::kAlignment : 16,
                   device);
}

bool QuickCheck::passes(const Slot& slot, const TensorView& view) {
  const std::uintptr_t at = address(view.data);
  if (view.dtype != slot.dense.dtype || view.shape != slot.dense.shape ||
      view.strides != slot.dense.strides || at % 16 != 0) {
    return false;
  }
  const auto holds = [at](const core::AddressRange& range) { return range.begin <= at && at < range.end; };
  return std::ranges::any_of(allocations_, holds) ||
         holds(allocations_[asked_++ % allocations_.size()] = device_.allocation_of(view.data));
}

bool is_direct(const Slot& slot, const TensorView& view) {
  const Shape wanted = strides_of(slot.dense);
  for (std::size_t axis = 0; axis < wanted.size(); ++axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != wanted[axis]) return false;
  }
  return view.dtype == slot.dense.dtype && address(view.data) % 16 == 0;
}

core::Conversion conversion(const TensorView& from, const TensorView& to) {
  const Shape from_strides = strides_of(from), to_strides = strides_of(to);
  // The axis along which `to` is densest goes last, so that neighbouring threads write neighbouring elements.
  std::vector<std::size_t> axes(to.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, [&](std::size_t a, std::size_t b) { return to_strides[a] > to_strides[b]; });
  core::Conversion result{.from = {from.data, from.dtype}, .to = {to.data, to.dtype}};
  // Axes that continue each other on both sides become one, which spares each element a division.
  std::size_t place = 4;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (to.shape[*axis] == 1) continue;
    const auto continues = [&](const Shape& strides, const core::Conversion::Side& side) {
      return place < 4 && strides[*axis] == side.strides[place] * result.extents[place];
    };
    if (!continues(from_strides, result.from) || !continues(to_strides, result.to)) {
      --place;
      result.from.strides[place] = from_strides[*axis];
      result.to.strides[place] = to_strides[*axis];
    }
    result.extents[place] *= to.shape[*axis];
  }
  return result;
}

std::size_t solid_bytes(const TensorView& view) {
  std::int64_t span = 1;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.strides[axis] < 0 && view.shape[axis] > 1) return 0;
    span += (view.shape[axis] - 1) * view.strides[axis];
  }
  return span <= element_count(view.shape) ? span * size_of(view.dtype) : 0;
}

void require_apart(std::vector<Region> regions) {
  std::erase_if(regions, [](const Region& region) { return region.bytes == 0; });
  std::ranges::sort(regions, {}, [](const Region& region) { return address(region.data); });
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const Region& a = regions[i];
    for (std::size_t j = i + 1; j < regions.size() && address(regions[j].data) < address(a.data) + a.bytes;
         ++j) {
      const Region& b = regions[j];
      require(!a.written && !b.written, "The memory of ", *a.name, " overlaps that of ", *b.name, ", and ",
              *(a.written ? a : b).name, " is written. Give it memory of its own.");
    }
  }
}

}  // namespace twinfuse::layers
