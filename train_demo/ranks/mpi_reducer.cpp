#include <mpi.h>

#include <algorithm>
#include <deque>

#include "train_demo/half.hpp"
#include "train_demo/ranks/ranks.hpp"

namespace train {
namespace {

class MpiReducer final : public Reducer {
 public:
  void sum(double* values, std::size_t count) override {
    MPI_Allreduce(MPI_IN_PLACE, values, static_cast<int>(count), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  }

  void start_sum(void* values, std::size_t count, twinfuse::DType dtype) override {
    Sum& started = sums_.emplace_back(Sum{values, dtype, std::vector<float>(count)});
    with_host_type(dtype, [&]<class T>(T) {
      const T* own = static_cast<const T*>(values);
      std::transform(own, own + count, started.wide.begin(),
                     [](T value) { return static_cast<float>(value); });
    });
    MPI_Iallreduce(MPI_IN_PLACE, started.wide.data(), static_cast<int>(count), MPI_FLOAT, MPI_SUM,
                   MPI_COMM_WORLD, &requests_.emplace_back());
    int finished = 0;  // MPI moves data only while it is being called.
    MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &finished, MPI_STATUSES_IGNORE);
  }

  void finish_sums() override {
    MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
    for (const Sum& each : sums_) {
      with_host_type(each.dtype, [&]<class T>(T) {
        std::ranges::transform(each.wide, static_cast<T*>(each.values), [](float value) { return T(value); });
      });
    }
    requests_.clear();
    sums_.clear();
  }

 private:
  struct Sum {
    void* values;
    twinfuse::DType dtype;
    std::vector<float> wide;  // MPI has no 16-bit floats.
  };

  std::deque<Sum> sums_;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::unique_ptr<Reducer> make_mpi_reducer() { return std::make_unique<MpiReducer>(); }

}  // namespace train
