#include "train_demo/ranks/ranks.hpp"

#include <cstdlib>
#include <string_view>

#include "train_demo/errors.hpp"

namespace train {
namespace {

// Open MPI's mpirun, MPICH's, and srun with PMIx, which gives no size.
bool is_one_of_several() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(name)) return std::string_view(size) != "1";
  }
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  return std::getenv("PMIX_RANK") != nullptr && (tasks == nullptr || std::string_view(tasks) != "1");
}

}  // namespace

std::unique_ptr<Ranks> join_ranks() {
  if (!is_one_of_several()) return std::make_unique<Ranks>();
#ifdef TRAIN_HAS_MPI
  return join_mpi_ranks();
#else
  refuse("This trainer was built without MPI, so its ranks would each train alone. Install MPI and rebuild.");
#endif
}

void require_same_on_all(Ranks& ranks, const std::string& what, const std::string& own) {
  const std::vector<std::string> all = ranks.gather(own);
  for (std::size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] != all[0]) {
      refuse("The ranks differ in ", what, ": rank 0 has ", all[0], ", but rank ", rank, " has ", all[rank],
             ".");
    }
  }
}

}  // namespace train
