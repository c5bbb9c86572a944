// The worker's check of a caller's MPI communicator.
#include <berth/parallel/gradient_reducer.hpp>
#include <berth/parallel/mpi.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <ranks/worker.hpp>

using namespace berth;

void check_adoption(cpu<0> /*tag*/) {
  const launch_info launch = read_launcher();
  if (launch.size == 1) return;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, launch.rank % 2, launch.rank, &half);
  const auto alike = adopt_communicator<cpu<0>>(half);
  MPI_Comm_free(&half);
  const int size = (launch.size + 1 - launch.rank % 2) / 2;
  EXPECT(alike.rank() == launch.rank / 2 && alike.size() == size);
  const auto weight = trainable(ones<float, cpu<0>>({}));
  gradient_reducer sums({{"weight", weight}}, std::tuple{alike});
  backward(weight);
  sums.finish();
  EXPECT(to_vector(weight.grad())[0] == static_cast<float>(size));
}
