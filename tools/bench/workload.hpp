// What twinfuse-bench times. PyTorch's side gets the same through `twinfuse-bench --list`.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "twinfuse/tensor.hpp"

namespace bench {

struct LayerCase {
  std::string_view name;
  std::string_view spec;  // torch_layers.py builds its layer from this text too.
  bool block = false;     // Timed by time_block(), not time_layer().
};

inline constexpr std::array<LayerCase, 19> kLayerCases{{
    {"convbias-3x3", "convbias n=64 c=128 h=56 w=56 k=128 r=3 pad=1 act=relu dtype=f16"},
    {"convbias-1x1", "convbias n=64 c=1024 h=14 w=14 k=256 r=1 act=relu dtype=f16"},
    {"frozen-3x3", "convbn n=64 c=64 h=56 w=56 k=64 r=3 pad=1 act=relu mode=frozen dtype=f16"},
    {"frozen-3x3-stride2",
     "convbn n=64 c=256 h=28 w=28 k=256 r=3 stride=2 pad=1 act=relu mode=frozen dtype=f16"},
    {"frozen-1x1-residual",
     "convbn n=64 c=128 h=28 w=28 k=512 r=1 act=relu residual=1 mode=frozen dtype=f16"},
    {"layernorm-768-f16", "layernorm n=16384 c=768 dtype=f16"},
    {"layernorm-4096-f16", "layernorm n=4096 c=4096 dtype=f16"},
    {"layernorm-768-f32", "layernorm n=16384 c=768 dtype=f32"},
    {"layernorm-4096-f32", "layernorm n=4096 c=4096 dtype=f32"},
    // Of ResNet-50 at batch 256 and 224 pixels.
    {"bottleneck-stage1", "bottleneck n=256 c=256 h=56 w=56 width=64 dtype=f16", true},
    {"bottleneck-stage2", "bottleneck n=256 c=512 h=28 w=28 width=128 dtype=f16", true},
    {"bottleneck-stage3", "bottleneck n=256 c=1024 h=14 w=14 width=256 dtype=f16", true},
    {"bottleneck-stage4", "bottleneck n=256 c=2048 h=7 w=7 width=512 dtype=f16", true},
    {"bottleneck-projection", "bottleneck n=256 c=256 h=56 w=56 width=128 stride=2 dtype=f16", true},
    // Of ResNet-18 at batch 512 and 32 pixels.
    {"basic-stage1", "basic n=512 c=64 h=32 w=32 k=64 dtype=f16", true},
    {"basic-stage2", "basic n=512 c=128 h=16 w=16 k=128 dtype=f16", true},
    {"basic-stage3", "basic n=512 c=256 h=8 w=8 k=256 dtype=f16", true},
    {"basic-stage4", "basic n=512 c=512 h=4 w=4 k=512 dtype=f16", true},
    {"basic-projection", "basic n=512 c=64 h=32 w=32 k=128 stride=2 dtype=f16", true},
}};

// A frozen-BN ResNet-50 on images of changing sizes.
inline constexpr std::string_view kShapesCase = "resnet50-shapes";
inline constexpr int kDefaultSizes = 200, kVisits = 10;
inline constexpr int kBatch = 2, kSmallestSide = 640, kLargestSide = 1333;

// The input of each step: `sizes` different ones, kVisits times each, in a shuffled order that never changes.
std::vector<twinfuse::InputShape> shuffled_steps(int sizes);

}  // namespace bench
