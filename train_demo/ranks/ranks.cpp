#include "train_demo/ranks/ranks.hpp"

#include <cstdlib>
#include <string_view>

#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr const char* kSlurmCount = "SLURM_STEP_NUM_TASKS";

// How many processes a launcher says that it has started.
struct Launched {
  const char* variable = nullptr;
  std::string count;
};

// Open MPI's mpirun, MPICH's, or srun. An mpirun inside a step of srun goes by its own count.
Launched launched() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", kSlurmCount}) {
    if (const char* count = std::getenv(name)) return {name, count};
  }
  return {};
}

}  // namespace

std::unique_ptr<Ranks> join_ranks() {
  const auto [variable, count] = launched();
  // PMIx alone gives no count.
  if (variable != nullptr ? count == "1" : std::getenv("PMIX_RANK") == nullptr)
    return std::make_unique<Ranks>();
#ifdef TRAIN_HAS_MPI
  // Under srun without PMIx, starting MPI may abort the process.
  const bool unreachable =
      variable != nullptr && std::string_view(variable) == kSlurmCount && std::getenv("PMIX_RANK") == nullptr;
  std::unique_ptr<Ranks> ranks = unreachable ? std::make_unique<Ranks>() : join_mpi_ranks();
  if (variable != nullptr && count != text(ranks->place().ranks)) {
    refuse("The launcher has started ", count, " processes, as ", variable, " says, but MPI can join ",
           ranks->place().ranks,
           ", so they would not train together. Use srun --mpi=pmix, or the mpirun of the MPI that the "
           "trainer was built with. For runs that are meant to be apart, unset ",
           variable, ".");
  }
  return ranks;
#else
  refuse(
      "This trainer was built without MPI, so its ranks would each train alone. Install MPI and rebuild. For "
      "runs that are meant to be apart, unset ",
      variable != nullptr ? variable : "PMIX_RANK", ".");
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
