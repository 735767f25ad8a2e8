// Descriptions of 16-bit tensors for the copy engine of compute capability 9.0. Each copy moves one panel:
// some rows of 64 channels. All throw ErrorCode::kDevice.
#pragma once

#include <cuda.h>

#include <array>

#include "native/common/divisor.hpp"
#include "native/common/members.hpp"

namespace twinfuse::native {

inline constexpr int kPanel = 64, kPanelRowBytes = 2 * kPanel;
inline constexpr int kPanelBytes = kPanel * kPanelRowBytes;  // Of one with as many rows as channels.
inline constexpr int kMostStages = 8;                        // Of a pipeline of panels in shared memory.

inline int panels_for(std::int64_t count, int size = kPanel) { return ceil_div(count, size); }

// Where a tensor starts, and how many channels lead from one row to the next. That is zero if it is dense.
struct Pitched {
  Pitched(void* dense) : data(dense) {}  // NOLINT(google-explicit-constructor)
  // What is to be loaded for the port: the producer's input, if there is one.
  Pitched(const Launch& launch, core::Port port, const Producer& producer = {});

  void* data;
  std::int64_t pitch = 0;
};

CUtensorMap map_matrix(const Pitched& tensor, std::int64_t rows, std::int64_t columns, int panel_rows);
// A panel ends with its image.
CUtensorMap map_images(const Pitched& tensor, std::int64_t images, std::int64_t pixels, std::int64_t c,
                       int panel_rows);
// KRSC. A panel has a row for each filter, at one tap.
CUtensorMap map_filter(void* data, std::int64_t k, int taps, std::int64_t c, int panel_rows);
// Every stride-th pixel of the input of `shape`, from (plane / stride_w, plane % stride_w) on. A panel is
// [lines, images, pixels], and `box` has those three numbers from the last to the first.
// With fewer `channels`, a row still takes the room of a whole one.
CUtensorMap map_plane(const Pitched& tensor, const core::Geometry& shape, int plane,
                      const std::array<unsigned, 3>& box, unsigned channels = kPanel);
// The input of `shape`. A panel has a row for each output pixel, at one tap.
CUtensorMap map_windows(const Pitched& tensor, const core::Geometry& shape, int panel_rows);
bool can_map_windows(const core::Geometry& shape);

}  // namespace twinfuse::native
