// How a loop over [rows, columns] is shared out. Each worker stays in one column, so that it divides and
// reads per-channel values only once, and neighbouring workers read neighbouring elements.
#pragma once

#include <algorithm>

#include "compat/definition/raw.hpp"

namespace twinfuse::core {

// Worker i has column i % columns, and every lanes-th row from i / columns on; or, for a Body with an
// end_stretch, that share of the rows in one stretch.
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
    constexpr bool kStretches = requires { &Body::end_stretch; };
    const std::uint32_t stretch = kStretches ? (rows + lanes - 1) / lanes : 1, step = kStretches ? 1 : lanes;
    const std::uint32_t begin = worker / columns * stretch;
    const std::uint32_t end = kStretches && begin + stretch < rows ? begin + stretch : rows;
    const Body body(task, worker % columns);
    typename Body::Fetched now[kBatch], next[kBatch];
    const auto fetch_from = [&](std::uint32_t first) {
      TWINFUSE_UNROLL(kBatch)
      for (int i = 0; i < kBatch; ++i)
        next[i] = body.fetch(first + i * step < end ? first + i * step : end - 1);
    };
    fetch_from(begin);
    TWINFUSE_UNROLL(1)
    for (std::uint32_t first = begin; first < end; first += kBatch * step) {
      TWINFUSE_UNROLL(kBatch)
      for (int i = 0; i < kBatch; ++i) now[i] = next[i];
      fetch_from(first + kBatch * step);
      TWINFUSE_UNROLL(kBatch)
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < end) body.add(first + i * step, now[i], total);
      }
    }
    if constexpr (kStretches) Body::end_stretch(total);
  }
};

}  // namespace twinfuse::core
