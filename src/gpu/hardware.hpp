// What our own kernels may use of a GPU.
#pragma once

#include <algorithm>
#include <optional>

#include "twinfuse/tensor.hpp"

namespace twinfuse::gpu {

// What a block may ask for on every GPU from compute capability 8.0 on. It is all that 8.6 gives.
inline constexpr int kPortableSharedBytes = 99 << 10;

struct Hardware {
  int architecture = 0;  // The compute capability, such as 86.
  int multiprocessors = 0;
  int shared_bytes = 0;        // Of each multiprocessor.
  int block_shared_bytes = 0;  // The most that one block may ask for.
  int compiled = 0;  // The architecture of the portable kernels' code that it runs. Zero if it has none.

  // Only 9.0 has wgmma and TMA as we use them; later GPUs do not.
  bool is_hopper() const { return architecture == 90; }
  bool has_mma() const { return std::min(architecture, compiled) >= 80; }
  // How many blocks of that size fit a multiprocessor's shared memory.
  int resident_blocks(int block_bytes) const { return shared_bytes / (block_bytes + reserved_bytes()); }
  int reserved_bytes() const { return shared_bytes - block_shared_bytes; }  // The driver's, in each block.
};

// $TWINFUSE_MAX_ARCH. Throws ErrorCode::kInvalidArgument for a value that it cannot take.
std::optional<int> max_architecture();

// With no more instructions or shared memory than that architecture has.
Hardware limited(Hardware hardware, int architecture);

// Of the current device, within max_architecture().
Hardware usable_hardware();

// False for a stream of a green context, which may have fewer multiprocessors than the device.
bool has_whole_gpu(Stream stream);

// Whatever the limit. -1 is the current device. Zero if there is no such GPU.
int device_architecture(int device = -1);

}  // namespace twinfuse::gpu
