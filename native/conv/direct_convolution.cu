// Any convolution and its gradients, without tensor cores: the last resort where cuDNN has no right plan.
// A warp writes one element, and its lanes share the sum.
#include "native/common/pack.cuh"
#include "native/common/warp_sums.cuh"

namespace twinfuse::native {
namespace {

template <class T>
struct Direct {
  core::Geometry g;
  core::Args args;
  std::int64_t p, q, group_c, group_k;

  __device__ float at(Port port, std::int64_t i) const { return static_cast<float>(args.as<T>(port)[i]); }
  __device__ std::int64_t row_under(std::int64_t out, int r) const {
    return out * g.stride_h + r * g.dilation_h - g.pad_top;
  }
  __device__ std::int64_t column_under(std::int64_t out, int s) const {
    return out * g.stride_w + s * g.dilation_w - g.pad_left;
  }
  __device__ bool inside(std::int64_t h, std::int64_t w) const {
    return h >= 0 && h < g.h && w >= 0 && w < g.w;
  }

  __device__ double forward(std::int64_t i, int lane) const {
    const std::int64_t k = i % g.k, pixel = i / g.k, n = pixel / (p * q);
    double sum = 0;
    for (int tap = 0; tap < g.r * g.s; ++tap) {
      const std::int64_t h = row_under(pixel / q % p, tap / g.s), w = column_under(pixel % q, tap % g.s);
      if (!inside(h, w)) continue;
      const std::int64_t x = ((n * g.h + h) * g.w + w) * g.c + k / group_k * group_c;
      for (std::int64_t c = lane; c < group_c; c += 32)
        sum += at(Port::kX, x + c) * at(Port::kW, (k * g.r * g.s + tap) * group_c + c);
    }
    return sum;
  }

  __device__ double data_gradient(std::int64_t i, int lane) const {
    const std::int64_t c = i % g.c, pixel = i / g.c, n = pixel / (g.h * g.w), first_k = c / group_c * group_k;
    double sum = 0;
    for (int tap = 0; tap < g.r * g.s; ++tap) {
      const std::int64_t down = pixel / g.w % g.h - row_under(0, tap / g.s),
                         across = pixel % g.w - column_under(0, tap % g.s);
      if (down < 0 || across < 0 || down % g.stride_h != 0 || across % g.stride_w != 0) continue;
      if (down / g.stride_h >= p || across / g.stride_w >= q) continue;
      const std::int64_t dy = ((n * p + down / g.stride_h) * q + across / g.stride_w) * g.k;
      for (std::int64_t k = first_k + lane; k < first_k + group_k; k += 32) {
        sum += at(Port::kDy, dy + k) * at(Port::kW, (k * g.r * g.s + tap) * group_c + c % group_c);
      }
    }
    return sum;
  }

  __device__ double weight_gradient(std::int64_t i, int lane) const {
    const auto tap = static_cast<int>(i / group_c % (g.r * g.s));
    const std::int64_t k = i / group_c / (g.r * g.s), c = k / group_k * group_c + i % group_c;
    double sum = 0;
    for (std::int64_t line = 0; line < g.n * p; ++line) {
      const std::int64_t h = row_under(line % p, tap / g.s), image = line / p * g.h;
      for (std::int64_t column = lane; column < q; column += 32) {
        const std::int64_t w = column_under(column, tap % g.s);
        if (inside(h, w))
          sum +=
              at(Port::kX, ((image + h) * g.w + w) * g.c + c) * at(Port::kDy, (line * q + column) * g.k + k);
      }
    }
    return sum;
  }
};

template <class T>
__global__ void __launch_bounds__(gpu::kThreads)
    direct_kernel(const __grid_constant__ Direct<T> direct, Port result, std::int64_t count, bool add) {
  const int lane = threadIdx.x % 32;
  for (std::int64_t i = gpu::first_item() / 32; i < count; i += gpu::item_step() / 32) {
    double sum = result == Port::kY ? direct.forward(i, lane)
                                    : (result == Port::kDx ? direct.data_gradient(i, lane)
                                                           : direct.weight_gradient(i, lane));
    sum = warp_sum(sum);
    if (lane == 0)
      direct.args.template as<T>(result)[i] =
          static_cast<T>(static_cast<float>(sum) + (add ? direct.at(result, i) : 0));
  }
}

}  // namespace

void launch_direct_convolution(const Launch& launch) {
  const core::Geometry& g = launch.op.shape;
  const core::PortInfo result = core::ports(launch.op).back();
  const std::int64_t count = element_count(result.shape);
  with_pack(launch.op, [&](auto pack) {
    const Direct<typename decltype(pack)::Scalar> direct{g,     launch.args,    g.p(),
                                                         g.q(), g.c / g.groups, g.k / g.groups};
    direct_kernel<<<gpu::blocks_for(count * 32), gpu::kThreads, 0, gpu::cuda_stream(launch.stream)>>>(
        direct, result.port, count, launch.op.epilogue.accumulate);
  });
  gpu::check(cudaGetLastError(), "The direct convolution kernel");
}

}  // namespace twinfuse::native
