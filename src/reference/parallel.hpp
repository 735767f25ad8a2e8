#pragma once

#include <cstdint>
#include <functional>

namespace twinfuse::reference {

// Runs task(0) to task(count - 1), in any order, on this thread and a shared pool. Calls may nest or come
// from several threads. If a task throws, those not yet begun are dropped and the first exception is
// rethrown.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task);

}  // namespace twinfuse::reference
