// The C++ behind berth.torch, on simulated GPUs with the caller's streams and memory.
#include <berth/interop/dlpack_loss.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/host.hpp>

#include <simulator/caller.hpp>
#include <simulator/simulator.hpp>
#include <support/test.hpp>

#include <cmath>
#include <list>

using namespace berth;
using testing::check_mentions;
using testing::doubles;
using testing::message_of;
using testing::relative_error;

namespace {

/// Stands for PyTorch on one GPU: a stream, and tensors and scratch in that stream's order.
class framework {
 public:
  explicit framework(int index) : index_(index), stream_(testing::stream_on(index)) {
    cudaMemPoolProps properties{};
    properties.location.id = index;
    REQUIRE(cudaMemPoolCreate(&pool_, &properties) == cudaSuccess);
  }

  template <class T>
  const DLTensor* upload(const tensor<T, cpu<0>>& x) {
    const std::vector<T> values = to_vector(x);
    auto& [extents, made] = tensors_.emplace_back();
    extents.assign(x.shape().begin(), x.shape().end());
    made = {.data = allocate(values.size() * sizeof(T)),
            .device = {kDLCUDA, index_},
            .ndim = static_cast<int>(extents.size()),
            .dtype = detail::dlpack_type(dtype_of<T>),
            .shape = extents.data(),
            .strides = nullptr,
            .byte_offset = 0};
    copy(made.data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    return &made;
  }

  /// It waits for its own stream only.
  template <class T>
  std::vector<double> download(const DLTensor* x) {
    std::size_t count = 1;
    for (int axis = 0; axis < x->ndim; ++axis) count *= static_cast<std::size_t>(x->shape[axis]);
    std::vector<T> values(count);
    copy(values.data(), x->data, count * sizeof(T), cudaMemcpyDeviceToHost);
    return doubles(values);
  }

  /// Calls `work(context)` with another GPU current, and then frees the scratch.
  template <class Work>
  void call(Work work) {
    std::vector<void*> scratch;
    REQUIRE(cudaSetDevice(index_ + 1) == cudaSuccess);
    const long waits = simulator::host_waits();
    work(borrowed::context{.stream = stream_, .allocate = [&](std::size_t bytes) {
                             scratch.push_back(allocate(bytes));
                             REQUIRE(cudaSetDevice(index_ + 1) == cudaSuccess);
                             return scratch.back();
                           }});
    CHECK(simulator::host_waits() == waits);
    CHECK(testing::current_gpu() == index_ + 1);
    REQUIRE(cudaSetDevice(index_) == cudaSuccess);
    for (void* block : scratch) REQUIRE(cudaFreeAsync(block, stream_) == cudaSuccess);
  }

 private:
  void* allocate(std::size_t bytes) {
    void* data = nullptr;
    REQUIRE(cudaSetDevice(index_) == cudaSuccess);
    REQUIRE(cudaMallocFromPoolAsync(&data, bytes, pool_, stream_) == cudaSuccess);
    return data;
  }

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
    REQUIRE(cudaSetDevice(index_) == cudaSuccess);
    REQUIRE(cudaMemcpyAsync(to, from, bytes, kind, stream_) == cudaSuccess);
    REQUIRE(cudaStreamSynchronize(stream_) == cudaSuccess);
  }

  int index_;
  cudaStream_t stream_;
  cudaMemPool_t pool_ = nullptr;
  std::list<std::pair<std::vector<std::int64_t>, DLTensor>> tensors_;
};

/// Few enough tokens that the logits lie inside dW. The reference is the typed loss on a CPU.
template <class T>
void check_against_the_cpu(framework& torch, bool with_entropy, double tolerance) {
  const auto hidden = cast<T>(random_normal<float, cpu<0>>({2, 5, 64}, 1));
  const auto weight = cast<T>(random_normal<float, cpu<0>>({523, 64}, 2, 0, 0.25F));
  const auto labels =
      from_vector<std::int64_t, cpu<0>>({1, -100, 3, 4, 5, 522, 7, 8, -100, 0}, {2, 5});
  const auto x = trainable(cast<float>(hidden)), w = trainable(cast<float>(weight));
  const auto loss = linear_cross_entropy(x, w, labels, {.n_items = 20});
  backward(loss * 3.0F);

  const borrowed::loss_inputs in{.input = torch.upload(hidden),
                                 .weight = torch.upload(weight),
                                 .labels = torch.upload(labels),
                                 .n_items = torch.upload(full<std::int64_t, cpu<0>>({}, 20))};
  const borrowed::loss_outputs out{
      .loss = torch.upload(ones<float, cpu<0>>({})),
      .d_input = torch.upload(hidden),
      .d_weight = torch.upload(weight),
      .entropy = with_entropy ? torch.upload(ones<float, cpu<0>>({2, 5})) : nullptr};
  const DLTensor* upstream = torch.upload(full<float, cpu<0>>({}, 3));
  torch.call([&](const borrowed::context& caller) {
    borrowed::run_loss("linear_cross_entropy", in, out, {.counted_rows = 9}, caller);
    borrowed::scale(*out.d_input, *upstream, caller);
    borrowed::scale(*out.d_weight, *upstream, caller);
  });
  CHECK(relative_error(torch.download<float>(out.loss), doubles(to_vector(loss))) < tolerance);
  CHECK(relative_error(torch.download<T>(out.d_input), doubles(to_vector(x.grad()))) < tolerance);
  CHECK(relative_error(torch.download<T>(out.d_weight), doubles(to_vector(w.grad()))) < tolerance);
  if (!with_entropy) return;
  const no_grad off;
  const auto z = matmul(reshape(x, {10, 64}), transpose(w));
  const auto entropy = 0.0F - sum(softmax(z) * log_softmax(z), -1);
  CHECK(relative_error(torch.download<float>(out.entropy), doubles(to_vector(entropy))) <
        tolerance);
}

}  // namespace

TEST_CASE("the borrowed loss follows its caller from GPU to GPU and from stream to stream") {
  // A launcher must not renumber the caller's GPUs.
  for (const char* name : {"RANK", "LOCAL_RANK"})
    REQUIRE(setenv(name, "1", 1) == 0);        // NOLINT(concurrency-mt-unsafe)
  REQUIRE(setenv("WORLD_SIZE", "2", 1) == 0);  // NOLINT(concurrency-mt-unsafe)
  framework first(2), second(5), other_stream(2);
  check_against_the_cpu<float>(first, false, 1e-5);
  check_against_the_cpu<float>(second, true, 1e-5);
  check_against_the_cpu<bf16>(other_stream, true, 0x1p-7);
  check_against_the_cpu<bf16>(first, false, 0x1p-7);
  CHECK(simulator::gpus_with_context() == std::vector{2, 3, 5, 6});
}

TEST_CASE("the borrowed loss takes the Hopper kernel") {
  simulator::present_gpus("90a");
  framework torch(1);
  check_against_the_cpu<bf16>(torch, false, 0x1p-7);
  CHECK(simulator::wgmma_count() > 0);
}

TEST_CASE("the borrowed loss refuses another GPU and reports a bad label in the next call") {
  framework torch(1), elsewhere(3);
  const auto labels = full<int, cpu<0>>({2}, 9);
  borrowed::loss_inputs in{.input = torch.upload(zeros<float, cpu<0>>({2, 8})),
                           .labels = elsewhere.upload(labels)};
  const borrowed::loss_outputs out{.loss = torch.upload(ones<float, cpu<0>>({}))};
  const auto run = [&] {
    torch.call(
        [&](const auto& caller) { borrowed::run_loss("cross_entropy", in, out, {}, caller); });
  };
  check_mentions(message_of<usage_error>(run), {"on cuda:3, not on gpu<1> (cuda:1)"});
  in.labels = torch.upload(labels);
  run();
  CHECK(std::isnan(torch.download<float>(out.loss)[0]));
  in.labels = torch.upload(labels - 2);
  check_mentions(message_of<usage_error>(run), {"label 9 at row 0", "in an earlier call"});
  run();
  CHECK(torch.download<float>(out.loss)[0] == doctest::Approx(std::log(8.0)));
}
