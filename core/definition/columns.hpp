// How a loop over [rows, columns] is shared out. Each worker stays in one column, so that it divides and
// reads per-channel values only once, and neighbouring workers read neighbouring elements.
#pragma once

#include <algorithm>

#include "core/definition/raw.hpp"

namespace twinfuse::core {

// Worker i has column i % columns, and every lanes-th row from i / columns on.
struct Columns {
  std::uint32_t rows = 0, columns = 0, lanes = 1;

  // With at most about `workers`, and no fewer than `run` rows for each.
  static Columns shared_out(std::int64_t rows, std::int64_t columns, std::int64_t workers, std::int64_t run) {
    const std::int64_t lanes = std::max<std::int64_t>(std::min(workers / columns, (rows + run - 1) / run), 1);
    return {static_cast<std::uint32_t>(rows), static_cast<std::uint32_t>(columns),
            static_cast<std::uint32_t>(lanes)};
  }

  TWINFUSE_PORTABLE std::uint32_t workers() const { return columns * lanes; }

  // Body::fetch(row) only loads. It runs kBatch rows ahead of Body::add(row, fetched, total), which hides the
  // time that memory takes.
  template <class Body, int kBatch = Body::kBatch, class Total>
  TWINFUSE_PORTABLE void walk(const typename Body::Task& task, std::uint32_t worker, Total& total) const {
    const Body body(task, worker % columns);
    typename Body::Fetched now[kBatch], next[kBatch];
    const auto fetch_from = [&](std::uint32_t first) {
      TWINFUSE_UNROLL(kBatch)
      for (int i = 0; i < kBatch; ++i)
        next[i] = body.fetch(first + i * lanes < rows ? first + i * lanes : rows - 1);
    };
    fetch_from(worker / columns);
    TWINFUSE_UNROLL(1)
    for (std::uint32_t first = worker / columns; first < rows; first += kBatch * lanes) {
      TWINFUSE_UNROLL(kBatch)
      for (int i = 0; i < kBatch; ++i) now[i] = next[i];
      fetch_from(first + kBatch * lanes);
      TWINFUSE_UNROLL(kBatch)
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * lanes < rows) body.add(first + i * lanes, now[i], total);
      }
    }
  }
};

}  // namespace twinfuse::core
