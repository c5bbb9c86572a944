// What distributed tensors take part in, and what they do not.
#include <berth/berth.hpp>

#include <doctest/doctest.h>

using namespace berth;

namespace misuse {

struct first_argument {
  template <class X, class... More>
  X operator()(const X& x, const More&... /*more*/) const {
    return x;
  }
};

template <class A, class B>
struct distributed_arguments {
  partial<float, A, B> p;
  replicated<float, A, B> r;
  sharded<float, A, B> s;
  sharded_weight<float, A, B> w;
  replicated<std::int64_t, A, B> ids;
  partial<float, B, A> other_p;
  replicated<float, B, A> other_r;
  sharded<float, B, A> other_s;
  tensor<float, A> x;
  tensor<float, B> y;
  tensor<std::int64_t, A> labels;
  column_parallel_linear<float, A, B> columns;
  row_parallel_linear<float, A, B> rows;
  vocab_parallel_embedding<float, A, B> table;
  linear<float, A> layer;
  communicator<A> ranks;
  vocabulary_shards<A> split;
  first_argument first;
};

}  // namespace misuse

// The static_assert lets nvcc's front end check the same, without a program to run.
#define COMPILES(...) COMPILES_AS(DOCTEST_ANONYMOUS(Distributed), true, __VA_ARGS__)
#define REFUSED(...) COMPILES_AS(DOCTEST_ANONYMOUS(Distributed), false, __VA_ARGS__)
#define COMPILES_AS(Takes, wanted, ...)                                             \
  template <class A, class B>                                                       \
  concept Takes = requires(misuse::distributed_arguments<A, B> a) { __VA_ARGS__; }; \
  TEST_CASE("distributed tensors in " #__VA_ARGS__) {                               \
    static_assert(Takes<gpu<0>, gpu<1>> == (wanted), #__VA_ARGS__);                 \
    CHECK(Takes<cpu<0>, cpu<1>> == (wanted));                                       \
  }

// NOLINTBEGIN(readability-identifier-naming): the concepts' names are generated
// clang-format off
COMPILES(a.p + a.p)
COMPILES(a.p - a.p)
COMPILES(-a.p)
COMPILES(2 * a.p)
COMPILES(a.p / 2.0F)
COMPILES(a.p * a.r)
COMPILES(a.p += a.p)
COMPILES(a.s * a.s + 1)
COMPILES(a.r / a.r)
COMPILES(sum_on<A>(a.p))
COMPILES(join_on<B>(a.s))
COMPILES(join_on<B>(a.r))
COMPILES(replicate(a.p))
COMPILES(shard(a.p, 0))
COMPILES(cross_entropy(a.s, a.ids))
COMPILES(linear_cross_entropy(a.r, a.s, a.ids, {.shift = true, .class_weight = a.r, .bias = a.s}))
COMPILES(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.bias = a.s}))
COMPILES(token_log_probs(a.r, a.w, a.ids))
COMPILES(linear_divergence(a.r, a.s, a.r, a.w, a.ids))
REFUSED(linear_divergence(a.r, a.s, a.x, a.w, a.ids))
REFUSED(linear_divergence(a.r, a.s, a.other_r, a.s, a.ids))
REFUSED(linear_divergence(a.r, a.s, a.r, a.other_s, a.ids))
COMPILES(linear_divergence(a.split, a.x, a.x, a.x, a.x, a.labels))
REFUSED(linear_divergence(a.split, a.x, a.x, a.y, a.x, a.labels))
COMPILES(on_each(a.first, a.s, a.r))
COMPILES(sum_of_each(a.first, a.s, a.r))
COMPILES(transfer(a.y, a.s))
COMPILES(transfer(a.r, a.r))
COMPILES(split(a.s, 0, 2))
COMPILES(a.columns(a.r))
COMPILES(a.rows(a.s))
COMPILES(a.table(a.ids))
COMPILES(a.ranks.all_to_all(a.x))
COMPILES(all_reduce(a.ranks, a.x))
COMPILES(cross_entropy(a.split, a.x, a.labels))
COMPILES(linear_cross_entropy_into(a.split, a.x, a.x, a.labels, {.d_input = a.x}))
COMPILES(linear_cross_entropy_into(a.split, a.x, a.x, a.labels, loss_buffers<float, A>{.d_input = a.x}))

REFUSED(a.p * a.p)
REFUSED(a.p + 1)
REFUSED(1 / a.p)
REFUSED(a.p + a.r)
REFUSED(a.p + a.x)
REFUSED(a.p * a.s)
REFUSED(a.p *= a.p)
REFUSED(exp(a.p))
REFUSED(sum(a.p))
REFUSED(cast<bf16>(a.p))
REFUSED(to_scalar(a.p))
REFUSED(backward(a.p))
REFUSED(matmul(a.p, a.p))
REFUSED(on_each(a.first, a.p))
REFUSED(sum_of_each(a.first, a.s, a.p))
REFUSED(sum_of_each(a.first, a.r, a.r))
REFUSED(transfer(a.x, a.p))
REFUSED(transfer(a.labels, a.s))
REFUSED(transfer(a.other_s, a.s))
REFUSED(dropout(a.ids, 0.5F, 1))
REFUSED(split(a.p, 0, 2))
REFUSED(join_on<A>(a.p))
REFUSED(part_on<A>(a.p))
REFUSED(transfer<A>(a.p))
REFUSED(a.r = a.p)
REFUSED(a.x = a.p)
REFUSED(a.columns(a.p))
REFUSED(linear_cross_entropy(a.p, a.s, a.ids))
REFUSED(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.token_weight = a.p}))
REFUSED(a.p + a.other_p)
REFUSED(a.p * a.other_r)
REFUSED(a.s + a.other_s)
REFUSED(a.r + a.other_r)
REFUSED(a.r = a.other_r)
REFUSED(on_each(a.first, a.s, a.other_s))
REFUSED(linear_cross_entropy(a.other_r, a.s, a.ids))
REFUSED(linear_cross_entropy(a.r, a.other_s, a.ids))
REFUSED(cross_entropy(a.other_s, a.ids))
REFUSED(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.bias = a.other_s}))
REFUSED(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.n_items = a.other_r}))
REFUSED(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.lse = a.other_r}))
REFUSED(a.rows(a.other_s))
REFUSED(a.columns(a.other_r))
REFUSED(a.s + a.r)
REFUSED(a.s + a.x)
REFUSED(a.x = a.s)
REFUSED(a.x = a.r)
REFUSED(relu(a.s))
REFUSED(reshape(a.s, {2, 2}))
REFUSED(matmul(a.x, a.r))
REFUSED(to_vector(a.r))
REFUSED(transfer<B>(a.s))
REFUSED(sum_on<A>(a.s))
REFUSED(part_on<gpu<2>>(a.s))
REFUSED(a.layer(a.r))
REFUSED(linear_cross_entropy(a.x, a.s, a.ids))
REFUSED(linear_cross_entropy(a.r, a.x, a.ids))
REFUSED(linear_cross_entropy(a.r, a.r, a.ids))
REFUSED(cross_entropy(a.r, a.ids))
REFUSED(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.bias = a.r}))
REFUSED(linear_cross_entropy(a.r, a.s, a.ids, loss_options<device_list<A, B>>{.class_weight = a.x}))
REFUSED(a.columns(a.x))
REFUSED(a.rows(a.r))
REFUSED(a.table(a.labels))
REFUSED(a.ranks.reduce_scatter(a.y))
REFUSED(a.ranks.all_to_all(a.y))
REFUSED(all_reduce(a.ranks, a.y))
REFUSED(all_gather(a.ranks, a.y))
REFUSED(reduce_scatter(a.ranks, a.y))
REFUSED(all_to_all(a.ranks, a.y))
REFUSED(broadcast(a.ranks, a.y, 1))
REFUSED(all_reduce_gradient(a.ranks, a.y))
REFUSED(all_reduce_value(a.ranks, a.y))
REFUSED(cross_entropy(a.split, a.y, a.labels))
REFUSED(linear_cross_entropy(a.split, a.x, a.y, a.labels))
REFUSED(token_log_probs(a.split, a.y, a.x, a.labels))
REFUSED(linear_cross_entropy_into(a.split, a.x, a.x, a.labels, loss_buffers<float, A>{.d_input = a.y}))
// clang-format on
// NOLINTEND(readability-identifier-naming)
