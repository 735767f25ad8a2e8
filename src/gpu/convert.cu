#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/convert.hpp"
#include "gpu/launch.cuh"

namespace twinfuse::gpu {
namespace {

constexpr int kGroup = 4;

template <class T>
struct alignas(kGroup * sizeof(T)) Group {
  T values[kGroup];
};

// A trainer's f32 weights and their gradients take this way in every step.
template <class From, class To>
struct DenseCast {
  core::Conversion whole;

  __host__ __device__ std::int64_t count() const { return whole.count() / kGroup; }
  __device__ void apply(std::int64_t i) const {
    const Group<From> from = static_cast<const Group<From>*>(whole.from.data)[i];
    Group<To> to;
#pragma unroll
    for (int j = 0; j < kGroup; ++j) to.values[j] = static_cast<To>(from.values[j]);
    static_cast<Group<To>*>(whole.to.data)[i] = to;
  }
};

bool is_dense_cast(const core::Conversion& conversion) {
  const auto is_dense = [](const core::Conversion::Side& side) {
    return side.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(side.data) % sizeof(Group<float>) == 0;
  };
  return is_dense(conversion.from) && is_dense(conversion.to) &&
         conversion.count() == conversion.extents[3] && conversion.count() % kGroup == 0 &&
         !conversion.accumulate && conversion.offset == 0;
}

}  // namespace

void launch_conversion(const core::Conversion& conversion, Stream stream) {
  using enum DType;
  const auto launch = [&](const auto& task) { for_each(task, "The conversion kernel", stream); };
  const auto casts = [&](DType from, DType to) {
    return conversion.from.dtype == from && conversion.to.dtype == to && is_dense_cast(conversion);
  };
  if (casts(kF32, kF16)) return launch(DenseCast<float, __half>{conversion});
  if (casts(kF32, kBF16)) return launch(DenseCast<float, __nv_bfloat16>{conversion});
  if (casts(kF16, kF32)) return launch(DenseCast<__half, float>{conversion});
  if (casts(kBF16, kF32)) return launch(DenseCast<__nv_bfloat16, float>{conversion});
  launch(conversion);
}

cudaError_t load_a_kernel() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, for_each_kernel<core::Conversion>);
  cudaGetLastError();
  return status;
}

int compiled_architecture() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, for_each_kernel<core::Conversion>) != cudaSuccess)
    cudaGetLastError();
  return attributes.ptxVersion;
}

}  // namespace twinfuse::gpu
