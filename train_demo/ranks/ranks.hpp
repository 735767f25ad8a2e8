// The processes that train one model together.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "train_demo/device.hpp"

namespace train {

// Sums device memory over all ranks, in place. All make the same calls in the same order, and all get the
// same bits. On a GPU the calls can be captured.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // In order with the queue's work.
  virtual void sum(double* values, std::size_t count) = 0;
  // After the queue's work so far, and beside what follows until finish_sums().
  virtual void start_sum(void* values, std::size_t count, twinfuse::DType dtype) = 0;
  virtual void finish_sums() = 0;
};

struct Place {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;  // Among the ranks on this machine.
  int local_ranks = 1;
};

// This class itself is a process that trains alone. sum(), gather() and make_reducer() wait for all ranks.
class Ranks {
 public:
  virtual ~Ranks() = default;

  const Place& place() const { return place_; }
  bool is_first() const { return place_.rank == 0; }

  virtual std::int64_t sum(std::int64_t own) { return own; }
  // Each rank's bytes, by rank.
  virtual std::vector<std::string> gather(const std::string& own) { return {own}; }
  // Null for a single rank. The device must outlive it.
  virtual std::unique_ptr<Reducer> make_reducer(const Device& /*device*/) { return nullptr; }

  // The job is ended once that many seconds pass with no call of this, sum() or gather().
  virtual void set_timeout(int /*seconds*/) {}
  virtual void show_life() {}
  // Ends the whole job, since the other ranks would wait for this one. A single rank returns.
  virtual void abort_others(int /*exit_status*/) {}

 protected:
  Place place_;
};

// Starts MPI if a launcher such as mpirun has started more than one process. Refuses if MPI does not see them
// all.
std::unique_ptr<Ranks> join_ranks();

// Only in a build with MPI.
std::unique_ptr<Ranks> join_mpi_ranks();
std::unique_ptr<Reducer> make_mpi_reducer();
// Only in a build with NCCL's header.
std::unique_ptr<Reducer> make_nccl_reducer(Ranks& ranks, twinfuse::Stream stream);

// Refuses a job whose ranks differ in `what`.
void require_same_on_all(Ranks& ranks, const std::string& what, const std::string& own);

}  // namespace train
