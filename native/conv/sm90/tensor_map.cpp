#include "native/conv/sm90/tensor_map.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "gpu/driver.hpp"

namespace twinfuse::native {
namespace {

// The engine only moves the bits, so one type serves f16 and bf16.
constexpr CUtensorMapDataType kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;

template <class Function>
Function* required_function(const char* name) {
  Function* function = gpu::driver_function<Function>(name);
  if (function == nullptr) core::fail(ErrorCode::kDevice, "the driver lacks ", name);
  return function;
}

// A tensor, innermost axis first. But for its `pitch`, it is dense.
template <std::size_t kRank>
struct Axes {
  explicit Axes(const std::array<std::int64_t, kRank>& sizes, std::int64_t pitch = 0) {
    std::ranges::copy(sizes, extents.begin());
    cuuint64_t bytes = 2;
    for (std::size_t axis = 0; axis < kRank; ++axis)
      strides[axis] = bytes *= axis == 0 && pitch != 0 ? pitch : extents[axis];
    steps.fill(1);
  }
  std::array<cuuint64_t, kRank> extents = {};
  std::array<cuuint64_t, kRank> strides = {};  // In bytes, from the second axis on.
  std::array<cuuint32_t, kRank> steps = {};
};

void check(CUresult status) {
  if (status != CUDA_SUCCESS)
    core::fail(ErrorCode::kDevice, "the driver refused a tensor map with status ", int{status});
}

template <std::size_t kRank>
CUtensorMap map_boxes(void* data, const Axes<kRank>& axes, const std::array<cuuint32_t, kRank>& box) {
  static auto* const kEncode = required_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  CUtensorMap map{};
  check(kEncode(&map, kType, kRank, data, axes.extents.data(), axes.strides.data(), box.data(),
                axes.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

// How far the windows' corners reach beyond the first pixel and the last, across and down.
std::array<int, 2> first_corner(const core::Geometry& g) { return {-g.pad_left, -g.pad_top}; }
std::array<int, 2> last_corner(const core::Geometry& g) {
  return {g.pad_right - (g.s - 1) * g.dilation_w, g.pad_bottom - (g.r - 1) * g.dilation_h};
}

}  // namespace

Pitched::Pitched(const Launch& launch, core::Port port, const Producer& producer)
    : data(producer.input_or(launch.args[port])) {
  const core::Slice& slice = *core::slice_at(launch.op.slices, port);
  data = static_cast<std::uint16_t*>(data) + slice.first;
  pitch = slice.pitch;
}

CUtensorMap map_matrix(const Pitched& tensor, std::int64_t rows, std::int64_t columns, int panel_rows) {
  return map_boxes(tensor.data, Axes<2>({columns, rows}, tensor.pitch), {kPanel, 1U * panel_rows});
}

CUtensorMap map_images(const Pitched& tensor, std::int64_t images, std::int64_t pixels, std::int64_t c,
                       int panel_rows) {
  return map_boxes(tensor.data, Axes<3>({c, pixels, images}, tensor.pitch), {kPanel, 1U * panel_rows, 1});
}

CUtensorMap map_filter(void* data, std::int64_t k, int taps, std::int64_t c, int panel_rows) {
  return map_boxes(data, Axes<3>({c, taps, k}), {kPanel, 1, 1U * panel_rows});
}

CUtensorMap map_plane(const Pitched& tensor, const core::Geometry& shape, int plane,
                      const std::array<unsigned, 3>& box, unsigned channels) {
  const int top = plane / shape.stride_w, left = plane % shape.stride_w;
  const cuuint64_t pixel = 2 * (tensor.pitch != 0 ? tensor.pitch : shape.c), line = shape.w * pixel;
  Axes<4> axes({shape.c, panels_for(shape.w - left, shape.stride_w), shape.n,
                panels_for(shape.h - top, shape.stride_h)});
  axes.strides = {shape.stride_w * pixel, shape.h * line, shape.stride_h * line};
  return map_boxes(static_cast<std::byte*>(tensor.data) + top * line + left * pixel, axes,
                   {channels, box[0], box[1], box[2]});
}

bool can_map_windows(const core::Geometry& shape) {
  constexpr int kFarthest = 127, kLargestStride = 8;
  const auto near = [](int offset) { return std::abs(offset) <= kFarthest; };
  return std::ranges::all_of(first_corner(shape), near) && std::ranges::all_of(last_corner(shape), near) &&
         near((shape.r - 1) * shape.dilation_h) && near((shape.s - 1) * shape.dilation_w) &&
         std::max(shape.stride_h, shape.stride_w) <= kLargestStride;
}

CUtensorMap map_windows(const Pitched& tensor, const core::Geometry& shape, int panel_rows) {
  static auto* const kEncode =
      required_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  Axes<4> axes({shape.c, shape.w, shape.h, shape.n}, tensor.pitch);
  axes.steps[1] = shape.stride_w;
  axes.steps[2] = shape.stride_h;
  CUtensorMap map{};
  check(kEncode(&map, kType, 4, tensor.data, axes.extents.data(), axes.strides.data(),
                first_corner(shape).data(), last_corner(shape).data(), kPanel, panel_rows, axes.steps.data(),
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace twinfuse::native
