// The operations that route tokens and sample them leave their decisions on the GPU.
#include <berth/nn/layer_norm.hpp>
#include <berth/ops/cumsum.hpp>
#include <berth/ops/sort.hpp>
#include <berth/tensor/host.hpp>

#include <simulator/simulator.hpp>
#include <support/test.hpp>

using namespace berth;

TEST_CASE("sorting and indexing wait on the host neither forward nor backward") {
  bind_devices("cuda:0");
  const auto x = trainable(random_normal<float, gpu<0>>({50, 200}, 1));
  const auto row = trainable(ones<float, gpu<0>>({200}));
  const long waits = simulator::host_waits();
  const auto [values, indices] = sort(layer_normalize(sin(x), row, row));
  const auto chosen = reshape(topk(x, 2, 0).indices, {-1});
  const auto routed = index_add(values, 0, chosen, index_select(x, 0, chosen));
  backward(logsumexp(cumsum(gather(routed, 1, indices))) +
           variance(one_hot<float>(chosen, 200) * row));
  CHECK(simulator::host_waits() == waits);
  CHECK(to_scalar(amax(abs(x.grad()))) > 0);
  CHECK(simulator::host_waits() > waits);
}
