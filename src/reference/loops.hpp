// Parallel loops. How they divide the work depends on the shape alone, so results do not depend on the
// threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/op.hpp"
#include "reference/parallel.hpp"

namespace twinfuse::reference {

// Enough work to be worth a task.
inline constexpr std::int64_t kTaskElements = 1 << 15;

inline std::int64_t divide_up(std::int64_t value, std::int64_t step) { return (value + step - 1) / step; }

// Calls body(first, last) for consecutive ranges of `step` that cover [0, count).
template <class Body>
void for_each_range(std::int64_t count, std::int64_t step, const Body& body) {
  parallel_for(divide_up(count, step),
               [&](std::int64_t task) { body(task * step, std::min(count, (task + 1) * step)); });
}

// Calls body(i) for each i in [0, count). The calls must be independent, for they are vectorized.
template <class Body>
void for_each_index(std::int64_t count, const Body& body) {
  for_each_range(count, kTaskElements, [&](std::int64_t first, std::int64_t last) {
    const Body local = body;  // Lets the compiler keep the captures in registers.
#pragma omp simd
    for (std::int64_t i = first; i < last; ++i) local(i);
  });
}

// Likewise body(i, channel) for each element of the input of `shape`.
template <class Body>
void for_each_element(const core::Geometry& shape, const Body& body) {
  for_each_range(shape.rows(), divide_up(kTaskElements, shape.c), [&](std::int64_t first, std::int64_t last) {
    const Body local = body;
    const std::int64_t channels = shape.c;
    for (std::int64_t row = first; row < last; ++row) {
#pragma omp simd
      for (std::int64_t c = 0; c < channels; ++c) local(row * channels + c, c);
    }
  });
}

// For each channel, the sum in f64 of term(i, channel) over the input of `shape`.
template <class Term>
std::vector<double> sum_by_channel(const core::Geometry& shape, const Term& term) {
  constexpr std::int64_t kMostParts = 256;
  const std::int64_t step = std::max(divide_up(kTaskElements, shape.c), divide_up(shape.rows(), kMostParts));
  std::vector<std::vector<double>> parts(divide_up(shape.rows(), step));
  for_each_range(shape.rows(), step, [&](std::int64_t first, std::int64_t last) {
    const Term local = term;
    const std::int64_t channels = shape.c;
    std::vector<double> part(channels + 8);  // The spare cache line keeps two threads' sums apart.
    double* const sums = part.data();
    for (std::int64_t row = first; row < last; ++row) {
#pragma omp simd
      for (std::int64_t c = 0; c < channels; ++c) sums[c] += local(row * channels + c, c);
    }
    parts[first / step] = std::move(part);
  });
  std::vector<double> total(shape.c);
  for (const std::vector<double>& part : parts) {
    for (std::int64_t c = 0; c < shape.c; ++c) total[c] += part[c];
  }
  return total;
}

}  // namespace twinfuse::reference
