// MPI's own error handler ends the job with a message, so no status is checked here.
#include <mpi.h>

#include <cstdlib>
#include <iostream>
#include <numeric>
#include <optional>

#include "train_demo/errors.hpp"
#include "train_demo/ranks/ranks.hpp"
#include "train_demo/ranks/watchdog.hpp"

namespace train {
namespace {

class MpiRanks final : public Ranks {
 public:
  MpiRanks() {
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &place_.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &place_.ranks);
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, place_.rank, MPI_INFO_NULL, &machine);
    MPI_Comm_rank(machine, &place_.local_rank);
    MPI_Comm_size(machine, &place_.local_ranks);
    MPI_Comm_free(&machine);
  }
  MpiRanks(const MpiRanks&) = delete;
  MpiRanks& operator=(const MpiRanks&) = delete;
  ~MpiRanks() override { MPI_Finalize(); }

  std::int64_t sum(std::int64_t own) override {
    MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    show_life();
    return own;
  }

  std::vector<std::string> gather(const std::string& own) override {
    const auto size = static_cast<int>(own.size());
    std::vector<int> sizes(place_.ranks), offsets(place_.ranks);
    MPI_Allgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, MPI_COMM_WORLD);
    std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), 0);
    std::string joined(offsets.back() + sizes.back(), '\0');
    MPI_Allgatherv(own.data(), size, MPI_BYTE, joined.data(), sizes.data(), offsets.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
    show_life();
    std::vector<std::string> all(place_.ranks);
    for (int rank = 0; rank < place_.ranks; ++rank) all[rank] = joined.substr(offsets[rank], sizes[rank]);
    return all;
  }

  std::unique_ptr<Reducer> make_reducer(const Device& device) override {
    if (place_.ranks == 1) return nullptr;
    if (!device.context.on_gpu()) return make_mpi_reducer();
#ifdef TRAIN_HAS_NCCL
    return make_nccl_reducer(*this, device.queue->stream());
#else
    refuse("This trainer was built without NCCL, which several GPUs need. Install its header and rebuild.");
#endif
  }

  void set_timeout(int seconds) override {
    watchdog_.emplace(seconds, [seconds, rank = place_.rank] {
      std::cerr << text("twinfuse-train: Rank ", rank, " has made no progress for ", seconds,
                        " s, so the job ends. Another rank may have died or stalled; see --timeout.\n");
      std::_Exit(EXIT_FAILURE);  // Only the main thread may call MPI. The launcher ends the other ranks.
    });
  }

  void show_life() override {
    if (watchdog_) watchdog_->reset();
  }

  void abort_others(int exit_status) override {
    if (place_.ranks > 1) MPI_Abort(MPI_COMM_WORLD, exit_status);
  }

 private:
  std::optional<Watchdog> watchdog_;
};

}  // namespace

std::unique_ptr<Ranks> join_mpi_ranks() { return std::make_unique<MpiRanks>(); }

}  // namespace train
