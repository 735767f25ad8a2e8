#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "train_demo/cuda_status.hpp"
#include "train_demo/kernels.hpp"

namespace train {
namespace {

constexpr int kThreads = 256;
constexpr int kWarp = 32;
constexpr int kCheckWidth = 8;   // Gradients to a thread: 16 bytes of a 16-bit type.
constexpr int kUpdateWidth = 4;  // Weights to a thread: 16 bytes of f32.
static_assert(FlatParameters::kAlignment % kCheckWidth == 0 &&
              FlatParameters::kAlignment % kUpdateWidth == 0);

// Neighbours that move in vector loads and stores.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

template <int kWidth, class T>
__device__ Pack<T, kWidth>& pack_at(T* data) {
  return *reinterpret_cast<Pack<T, kWidth>*>(data);
}

__device__ std::int64_t thread_index() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Every lane gets the result.
__device__ float warp_sum(float value) {
  for (int apart = kWarp / 2; apart > 0; apart /= 2) value += __shfl_xor_sync(~0U, value, apart);
  return value;
}

__device__ float warp_max(float value) {
  for (int apart = kWarp / 2; apart > 0; apart /= 2) value = fmaxf(value, __shfl_xor_sync(~0U, value, apart));
  return value;
}

template <class T, int kWidth>
__device__ Pack<float, kWidth> load_gradients(const FlatParameters& flat, std::int64_t first) {
  if (first >= flat.narrow_count) return pack_at<kWidth>(flat.wide_gradients + (first - flat.narrow_count));
  const Pack<T, kWidth> narrow = pack_at<kWidth>(static_cast<T*>(flat.narrow_gradients) + first);
  Pack<float, kWidth> wide;
  for (int i = 0; i < kWidth; ++i) wide.values[i] = static_cast<float>(narrow.values[i]);
  return wide;
}

// A block to an image.
template <class T>
__global__ void gather_kernel(Feed feed, Batch batch, const StepState* state) {
  const std::int64_t slot = blockIdx.x;
  const Sample sample = pick_sample(feed, state->step, batch.size, slot);
  const int elements = feed.shape.elements();
  T* image = static_cast<T*>(batch.images) + slot * elements;
  for (int i = threadIdx.x; i < elements; i += kThreads) image[i] = T(sample_value(feed, sample, i));
  if (threadIdx.x == 0) batch.labels[slot] = feed.labels[sample.image];
}

// A warp to a row.
template <class T>
__global__ void cross_entropy_kernel(Batch batch, const StepState* state) {
  const std::int64_t row = thread_index() / kWarp;
  const int lane = threadIdx.x % kWarp;
  if (row >= batch.size) return;
  const T* logits = static_cast<const T*>(batch.logits) + row * batch.classes;
  T* gradient = static_cast<T*>(batch.logits_gradient) + row * batch.classes;

  float top = -FLT_MAX;
  for (int c = lane; c < batch.classes; c += kWarp) top = fmaxf(top, static_cast<float>(logits[c]));
  top = warp_max(top);
  float sum = 0;  // fmaxf drops a NaN, but the sum keeps it.
  float mean = 0;
  for (int c = lane; c < batch.classes; c += kWarp) {
    sum += expf(static_cast<float>(logits[c]) - top);
    mean += static_cast<float>(logits[c]) - top;
  }
  sum = warp_sum(sum);
  mean = warp_sum(mean) / static_cast<float>(batch.classes);

  const int label = batch.labels[row];
  const float factor = state->loss_scale / static_cast<float>(batch.size * batch.ranks);
  for (int c = lane; c < batch.classes; c += kWarp) {
    const float probability = expf(static_cast<float>(logits[c]) - top) / sum;
    gradient[c] = T((probability - target(c == label, batch.label_smoothing, batch.classes)) * factor);
  }
  if (lane == 0)
    batch.losses[row] =
        smoothed_loss(sum, static_cast<float>(logits[label]) - top, mean, batch.label_smoothing);
}

template <class T>
__global__ void find_overflow_kernel(FlatParameters flat, StepState* state) {
  const std::int64_t first = thread_index() * kCheckWidth;
  bool overflow = false;
  if (first < flat.count) {
    const Pack<float, kCheckWidth> gradients = load_gradients<T, kCheckWidth>(flat, first);
    for (int i = 0; i < kCheckWidth; ++i) overflow |= !is_finite(gradients.values[i]);
  }
  if (__syncthreads_or(overflow) != 0 && threadIdx.x == 0) atomicOr(&state->overflow, 1);
}

template <class T>
__global__ void update_kernel(FlatParameters flat, const StepState* state) {
  const std::int64_t first = thread_index() * kUpdateWidth;
  if (first >= flat.count || state->overflow != 0) return;
  const float unscale = 1 / state->loss_scale;
  const float learning_rate = state->learning_rate, decay = flat.decay_at(first);
  const Pack<float, kUpdateWidth> gradients = load_gradients<T, kUpdateWidth>(flat, first);
  Pack<float, kUpdateWidth> weights = pack_at<kUpdateWidth>(flat.weights + first);
  Pack<float, kUpdateWidth> velocities = pack_at<kUpdateWidth>(flat.velocities + first);
  Pack<T, kUpdateWidth> narrow;
  for (int i = 0; i < kUpdateWidth; ++i) {
    sgd_update(weights.values[i], velocities.values[i], gradients.values[i] * unscale, learning_rate, decay);
    narrow.values[i] = T(weights.values[i]);
  }
  pack_at<kUpdateWidth>(flat.weights + first) = weights;
  pack_at<kUpdateWidth>(flat.velocities + first) = velocities;
  if (first < flat.narrow_count) pack_at<kUpdateWidth>(static_cast<T*>(flat.narrow_weights) + first) = narrow;
}

// One block, which sums in a fixed order.
__global__ void finish_step_kernel(Batch batch, Schedule schedule, LossScaling scaling, StepState* state) {
  __shared__ float warp_sums[kThreads / kWarp];
  float sum = 0;
  for (int row = threadIdx.x; row < batch.size; row += kThreads) sum += batch.losses[row];
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += warp_sums[warp];
  advance(*state, sum / static_cast<float>(batch.size * batch.ranks), schedule, scaling);
}

template <class Work>
void with_cuda_type(twinfuse::DType dtype, const Work& work) {
  if (dtype == twinfuse::DType::kF16) return work(__half{});
  if (dtype == twinfuse::DType::kBF16) return work(__nv_bfloat16{});
  work(float{});
}

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(cudaStream_t stream) : stream_(stream) {}

  void gather(const Feed& feed, const Batch& batch, const StepState* state) const override {
    with_cuda_type(batch.dtype, [&]<class T>(T) {
      launch(gather_kernel<T>, std::int64_t{batch.size} * kThreads, feed, batch, state);
    });
  }

  void cross_entropy(const Batch& batch, const StepState* state) const override {
    with_cuda_type(batch.dtype, [&]<class T>(T) {
      launch(cross_entropy_kernel<T>, std::int64_t{batch.size} * kWarp, batch, state);
    });
  }

  void find_overflow(const FlatParameters& flat, StepState* state) const override {
    with_cuda_type(flat.narrow_dtype, [&]<class T>(T) {
      launch(find_overflow_kernel<T>, flat.count / kCheckWidth, flat, state);
    });
  }

  void update(const FlatParameters& flat, const StepState* state) const override {
    with_cuda_type(flat.narrow_dtype,
                   [&]<class T>(T) { launch(update_kernel<T>, flat.count / kUpdateWidth, flat, state); });
  }

  void finish_step(const Batch& batch, const Schedule& schedule, const LossScaling& scaling,
                   StepState* state) const override {
    launch(finish_step_kernel, kThreads, batch, schedule, scaling, state);
  }

 private:
  // Unlike <<<>>> with cudaGetLastError, this cannot pick up an older error that someone else has handled.
  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), std::int64_t threads, Arguments... arguments) const {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>((threads + kThreads - 1) / kThreads));
    config.blockDim = dim3(kThreads);
    config.stream = stream_;
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launch one of the trainer's kernels");
  }

  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(twinfuse::Stream stream) {
  return std::make_unique<CudaKernels>(static_cast<cudaStream_t>(stream));
}

}  // namespace train
