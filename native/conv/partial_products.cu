// Adding up the parts of a matrix product, in a fixed order.
#include "native/common/sweep.cuh"

namespace twinfuse::native {
namespace {

using Quad = Pack<float, 4>;

constexpr unsigned kPartsAThread = 9,
                   kMostWays = 32;  // One round then takes two parts from each of 144 blocks.

// `ways` threads, a power of two, share the parts of each Quad.
template <class T>
__global__ void __launch_bounds__(gpu::kThreads)
    add_parts_kernel(const float* partial, int parts, unsigned ways, unsigned quads, unsigned matrix_quads,
                     T* matrix, float* sums) {
  __shared__ Quad shared[gpu::kThreads];
  const unsigned width = gpu::kThreads / ways, quad = blockIdx.x * width + threadIdx.x % width;
  Quad total{};
  if (quad < quads) {
    in_flight_masked<kPartsAThread>(
        threadIdx.x / width, ways, parts,
        [&](unsigned part) { return Quad::load(partial + std::size_t{4} * part * quads, quad); },
        [&](const Quad& values, unsigned /*part*/) {
#pragma unroll
          for (int i = 0; i < 4; ++i) total.values[i] += values[i];
        });
  }
  total.store(shared, threadIdx.x);
  __syncthreads();
  if (threadIdx.x >= width || quad >= quads) return;
  for (unsigned way = 1; way < ways; ++way) {
    const Quad values = Quad::load(shared, way * width + threadIdx.x);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] += values[i];
  }
  if (quad < matrix_quads) {
    Pack<T, 4>::of(total.values).store(matrix, quad);
  } else if (sums != nullptr) {
    total.store(sums, quad - matrix_quads);
  }
}

}  // namespace

void add_partial_products(const Launch& launch, int parts, bool sums) {
  const core::Geometry& g = launch.op.shape;
  const auto matrix_quads = static_cast<unsigned>(g.k * g.r * g.s * (g.c / g.groups) / 4),
             quads = matrix_quads + static_cast<unsigned>(sums ? g.k / 4 : 0);
  unsigned ways = 1;
  while (ways < kMostWays && ways * kPartsAThread < static_cast<unsigned>(parts)) ways *= 2;
  const auto add = [&]<class T>(T* matrix) {
    start(launch, add_parts_kernel<T>, gpu::blocks_for(std::int64_t{quads} * ways, 1 << 30),
          static_cast<const float*>(launch.workspace), parts, ways, quads, matrix_quads, matrix,
          launch.args.as<float>(Port::kSums));
  };
  if (launch.op.kind == core::OpKind::kProducts) {
    add(launch.args.as<float>(Port::kProducts));
  } else if (launch.op.dtype == DType::kF16) {
    add(launch.args.as<__half>(Port::kDw));
  } else {
    add(launch.args.as<__nv_bfloat16>(Port::kDw));
  }
}

}  // namespace twinfuse::native
