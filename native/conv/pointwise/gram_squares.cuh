// A warp's share of x^T x. The matrix is cut into squares of 16, and of two squares that mirror each other
// only one is computed. A warp has two neighbouring rows of squares.
#pragma once

#include "native/conv/pointwise/panel.cuh"

namespace twinfuse::native::pointwise {

// Which squares a warp of a team has. A tile is 16 channels.
template <int kChannels>
struct Squares {
  static constexpr int kSide = Gram::kSide, kWarps = Gram::team_warps(kChannels), kTiles = 2 * kWarps;

  // Its rows meet the tiles of the following warps, wrapping around. Two opposite warps split the squares
  // between them, so there each row meets one tile.
  static constexpr int kNear = kWarps - 2, kOthers = kNear + 2;
  __device__ static unsigned other_tile(unsigned warp, int i) {
    return (2 * warp + 2 + (i >= kNear && warp >= kWarps / 2 ? i ^ 1 : i)) % kTiles;
  }

  // Those squares come first. Then follow the one between its own tiles, and the two on the diagonal.
  static constexpr int kBetween = 2 * kNear + 2, kDiagonal = kBetween + 1, kCount = kDiagonal + 2;
  __device__ static constexpr int other_of(int square) {
    return square < 2 * kNear ? square / 2 : square - kNear;
  }

  // For each square, its left and right half. Then the two rows of squares, times ones.
  float sums[kCount + 1][2][4] = {};
};

// Of 16 rows.
template <int kChannels>
struct Operands {
  uint4 own[2], others[Squares<kChannels>::kOthers];
};

// Shared memory sets the pace, so the own tiles are loaded only as left operands.
template <class T, int kChannels>
__device__ __forceinline__ void multiply(const Operands<kChannels>& x, Squares<kChannels>& squares) {
  using S = Squares<kChannels>;
  const auto add = [&](int square, uint4 left, uint4 right) {
    multiply_add<T>(squares.sums[square][0], left, {right.x, right.y});
    multiply_add<T>(squares.sums[square][1], left, {right.z, right.w});
  };
  const auto as_right = [](uint4 left) { return uint4{left.x, left.z, left.y, left.w}; };
  const unsigned ones = narrow<T>(1, 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) multiply_add<T>(squares.sums[S::kCount][i], x.own[i], {ones, ones});
#pragma unroll
  for (int i = 0; i < S::kBetween; ++i) add(i, x.own[i % 2], x.others[S::other_of(i)]);
  add(S::kBetween, x.own[0], as_right(x.own[1]));
#pragma unroll
  for (int i = 0; i < 2; ++i) add(S::kDiagonal + i, x.own[i], as_right(x.own[i]));
}

// A team's sums in the workspace. Storing and adding them takes longer than anything but reading x, so
// nothing is there twice.
//
// First comes [kThreadQuads, thread of the team]. A square off the diagonal has a Quad for each half. Those
// on it share two: one for their lower left quarters, and one for what is above the diagonal in their first
// quarters, with the rest of their last. Then comes [tile, 8]: the sums of two channels, and the first's
// square.
template <int kChannels>
class GramPart {
  using S = Squares<kChannels>;
  static constexpr int kThreads = 32 * S::kWarps, kCorners = 2 * S::kDiagonal, kThreadQuads = kCorners + 2;

 public:
  static constexpr int kQuads = kThreadQuads * kThreads + S::kTiles * 8;
  static_assert(kQuads == Gram::part_quads(kChannels));

  // Calls store(to, quad) for this thread's.
  template <class Store>
  __device__ __forceinline__ static void pack(const S& squares, Quad* part, const Store& store) {
    const unsigned thread = threadIdx.x % kThreads, row = thread % 32 / 4, column = thread % 4 * 2;
    Quad* const own = part + thread;
    const auto* const diagonal = squares.sums + S::kDiagonal;
#pragma unroll
    for (int i = 0; i < kCorners; ++i) store(own + i * kThreads, Quad::of(squares.sums[i / 2][i % 2]));
    store(own + kCorners * kThreads, Quad::of([&](int i) { return diagonal[i / 2][0][2 + i % 2]; }));
    store(own + (kCorners + 1) * kThreads, Quad::of([&](int i) {
            return column + i % 2 > row ? diagonal[i / 2][0][i % 2] : diagonal[i / 2][1][2 + i % 2];
          }));
    if (column / 2 != row / 2) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* const sums = squares.sums[S::kCount][i];
      store(part + (thread / 32 * 16 + row) + (kThreadQuads * kThreads + i * 8),
            Quad{sums[0], sums[2], row % 2 == 0 ? diagonal[i][0][0] : diagonal[i][0][1], 0});
    }
  }

  // Where an element of the added parts goes: to both sides of the diagonal, into the column sums, or
  // nowhere.
  struct Places {
    __device__ void write(float total) const {
      if (first != nullptr) *first = *second = total;
    }

    float *first, *second;
  };

  __device__ Places places(unsigned quad, unsigned i) const {
    if (quad >= kThreadQuads * kThreads) {
      const unsigned rest = quad - kThreadQuads * kThreads, row = rest / 8 * S::kSide + i % 2 * 8 + rest % 8;
      if (i >= 2) return i == 2 ? in_matrix(row, row) : Places{};
      return sums != nullptr && row < channels ? Places{sums + row, sums + row} : Places{};
    }
    const unsigned own = quad / kThreads, warp = quad / 32 % S::kWarps, square = own / 2, row = quad % 32 / 4,
                   column = quad % 4 * 2 + i % 2;
    if (own < kCorners) {
      const unsigned right = square == S::kBetween ? 2 * warp + 1 : S::other_tile(warp, S::other_of(square));
      return in_matrix((2 * warp + square % 2) * S::kSide + i / 2 * 8 + row,
                       right * S::kSide + own % 2 * 8 + column);
    }
    const unsigned first = (2 * warp + i / 2) * S::kSide + (own > kCorners && column <= row ? 8 : 0);
    return in_matrix(first + (own == kCorners ? 8 : 0) + row, first + column);
  }

  __device__ void write(unsigned quad, const Quad& total) const {
#pragma unroll
    for (int i = 0; i < Quad::kSize; ++i) places(quad, i).write(total[i]);
  }

  unsigned channels;
  float *matrix, *sums;

 private:
  __device__ Places in_matrix(unsigned row, unsigned column) const {
    return max(row, column) < channels
               ? Places{matrix + row * channels + column, matrix + column * channels + row}
               : Places{};
  }
};

}  // namespace twinfuse::native::pointwise
