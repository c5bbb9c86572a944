#include <berth/backend/cuda/cudnn_support.hpp>
#include <berth/nn/attention.hpp>
#include <berth/nn/detail/attention_pass.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/graph.hpp>
#include <berth/tensor/host.hpp>

#include <array>
#include <numeric>

#include "support/test.hpp"

namespace {

using namespace berth;
using detail::array;
using detail::i64;
using detail::variable;
using numbers = std::vector<double>;
using results = std::array<numbers, 4>;  ///< the gradients by q, k and v, and the values

struct problem {
  i64 heads, key_heads, size;
  std::vector<i64> lengths;

  i64 tokens() const { return std::accumulate(lengths.begin(), lengths.end(), i64{0}); }
};

numbers read(const array& x) {
  std::vector<float> values(static_cast<std::size_t>(x.elements()));
  detail::download(values.data(), detail::as_type(x, dtype::f32));
  return testing::doubles(values);
}

/// One query against the `seen` keys up to its own. `q` and the results point at its head.
void attend_one(const problem& p, i64 seen, const double* q, const double* k, const double* v,
                const double* dy, const std::array<double*, 4>& out) {
  const double scale = 1 / std::sqrt(static_cast<double>(p.size));
  const i64 step = p.key_heads * p.size;
  numbers storage(2 * static_cast<std::size_t>(seen));
  double* weight = storage.data();
  double* pull = weight + seen;
  double sum = 0;
  double expected = 0;
  for (i64 j = 0; j < seen; ++j) {
    double score = 0;
    for (i64 i = 0; i < p.size; ++i) {
      score += q[i] * k[j * step + i];
      pull[j] += dy[i] * v[j * step + i];
    }
    sum += weight[j] = std::exp(scale * score);
    expected += weight[j] * pull[j];
  }
  const auto [dq, dk, dv, y] = out;
  for (i64 j = 0; j < seen; ++j) {
    const double share = weight[j] / sum;
    const double slope = scale * share * (pull[j] - expected / sum);
    for (i64 i = 0; i < p.size; ++i) {
      y[i] += share * v[j * step + i];
      dv[j * step + i] += share * dy[i];
      dq[i] += slope * k[j * step + i];
      dk[j * step + i] += slope * q[i];
    }
  }
}

/// The definition, in double, for q, k, v and the upstream gradient.
results reference(const problem& p, const std::array<array, 4>& given) {
  const numbers q = read(given[0]), k = read(given[1]), v = read(given[2]), dy = read(given[3]);
  results out{numbers(q.size()), numbers(k.size()), numbers(k.size()), numbers(q.size())};
  i64 start = 0;
  for (const i64 length : p.lengths) {
    for (i64 item = 0; item < length * p.heads; ++item) {
      const i64 own = (start * p.heads + item) * p.size;
      const i64 keys = (start * p.key_heads + item % p.heads / (p.heads / p.key_heads)) * p.size;
      attend_one(
          p, item / p.heads + 1, q.data() + own, k.data() + keys, v.data() + keys, dy.data() + own,
          {out[0].data() + own, out[1].data() + keys, out[2].data() + keys, out[3].data() + own});
    }
    start += length;
  }
  return out;
}

/// Strided ones start at an odd element, with gaps between their heads.
std::array<array, 4> inputs(detail::device& place, dtype type, const problem& p,
                            bool strided = false) {
  std::array<array, 4> all;
  for (std::size_t i = 0; i < 4; ++i) {
    const shape extents{p.tokens(), i % 3 == 0 ? p.heads : p.key_heads, p.size + (strided ? 3 : 0)};
    all[i] =
        sliced(random_array(place, type, extents, 40 + i, true, 0, 1), 2, strided ? 1 : 0, p.size);
  }
  return all;
}

results run(const problem& p, const std::array<array, 4>& given, detail::attention_engine* engine) {
  std::array<variable, 3> leaves;
  for (std::size_t i = 0; i < 3; ++i) leaves[i] = {given[i], make_leaf(given[i]).origin};
  const variable y = attend_packed(leaves[0], leaves[1], leaves[2], p.lengths, engine);
  propagate(y.origin, given[3]);
  return {read(leaves[0].origin->gradient), read(leaves[1].origin->gradient),
          read(leaves[2].origin->gradient), read(y.value)};
}

void check(detail::device& place, dtype type, const problem& p, detail::attention_engine* engine,
           bool strided = false) {
  INFO(detail::text(type, ", ", p.heads, " heads of ", p.size, ", ", p.tokens(), " tokens"));
  const auto given = inputs(place, type, p, strided);
  const results got = run(p, given, engine);
  const results want = reference(p, given);
  // Twice the type's unit roundoff, and for float what its sums and exponential add.
  const double limit = type == dtype::f32 ? 2e-6 : (type == dtype::f16 ? 0x1p-10 : 0x1p-7);
  for (std::size_t i = 0; i < 4; ++i) {
    CAPTURE(i);
    CHECK(testing::relative_error(got[i], want[i]) < limit);
  }
}

/// The blocked path, and the program's library if it takes this device.
template <class D>
std::vector<detail::attention_engine*> paths() {
  std::vector<detail::attention_engine*> all{nullptr};
  if (auto* fused = detail::attention_engine::of(detail::device_for<D>())) all.push_back(fused);
  return all;
}

/// A library that holds its caller to the interface, and computes by the blocked path.
struct model_library final : detail::attention_library {
  struct behaviour {
    bool ragged = true;
    bool gaps = true;       ///< whether it takes arrays with gaps between their tokens
    i64 longest = 1 << 20;  ///< it cannot build a longer plan
    int spoiled = -1;       ///< which of `results` has one wrong token
    std::vector<detail::attention_plan> built{};
    int launches = 0;
  };

  struct kernel final : detail::attention_kernel {
    kernel(behaviour& shared, const detail::attention_plan& own) : state(&shared), plan(own) {}

    std::vector<i64> lengths(const detail::attention_arrays& data) const {
      ++state->launches;
      using arrays = detail::attention_arrays;
      for (const auto member : {&arrays::q, &arrays::k, &arrays::v, &arrays::out, &arrays::d_out,
                                &arrays::dq, &arrays::dk, &arrays::dv}) {
        if (const array& x = data.*member)
          CHECK(x.strides == shape{plan.kind.strides.of(member), plan.kind.head_size, 1});
      }
      for (const array* x :
           {&data.q, &data.k, &data.v, &data.out, &data.d_out, &data.dq, &data.dk, &data.dv,
            &data.query_starts, &data.key_starts, &data.result_starts, &data.statistic_starts})
        CHECK(reinterpret_cast<std::uintptr_t>(x->read().data) % 16 == 0);
      CHECK(plan.kind.one_tile == (plan.kind.ragged && plan.length == 128));
      CHECK(plan.length % 128 == 0);
      CHECK(data.statistics.elements() >= data.q.extents[0] * plan.kind.heads);
      std::vector<i64> all(static_cast<std::size_t>(plan.rows), plan.length);
      numbers starts{0};
      for (std::size_t i = 0; i < all.size(); ++i) {
        if (plan.kind.ragged) all[i] = static_cast<i64>(read(data.lengths).at(i));
        CHECK((all[i] >= 1 && all[i] <= plan.length));
        starts.push_back(starts.back() + static_cast<double>(all[i]));
      }
      REQUIRE(static_cast<i64>(starts.back()) == data.q.extents[0]);
      if (!plan.kind.ragged) return all;
      for (const auto& [table, step] : {std::pair{data.query_starts, data.q.strides[0]},
                                        {data.key_starts, data.k.strides[0]},
                                        {data.result_starts, data.out.strides[0]},
                                        {data.statistic_starts, plan.kind.heads}}) {
        numbers elements = starts;
        for (double& start : elements) start *= static_cast<double>(step);
        CHECK(read(table) == elements);
      }
      return all;
    }

    void spoil(int which, const array& x) const {
      if (which == state->spoiled) map_into(sliced(x, 0, 1, 1), detail::formula::copy, 1.0F);
    }

    void forward(const detail::attention_arrays& data) override {
      detail::blocked_attention(data.q.place(), lengths(data)).forward(data);
      spoil(3, data.out);
    }

    void backward(const detail::attention_arrays& data) override {
      detail::blocked_attention(data.q.place(), lengths(data)).backward(data);
      spoil(0, data.dq);
      spoil(1, data.dk);
      spoil(2, data.dv);
    }

    behaviour* state;
    detail::attention_plan plan;
  };

  explicit model_library(behaviour& shared) : state(&shared) {}
  std::string name() const override { return "the model"; }
  bool takes(const detail::attention_kind& kind) const override {
    return kind.head_size % 8 == 0 && (state->ragged || !kind.ragged) &&
           (state->gaps || kind.strides.query == kind.heads * kind.head_size);
  }
  std::unique_ptr<detail::attention_kernel> build(const detail::attention_plan& plan) override {
    state->built.push_back(plan);
    detail::require<device_error>(plan.length <= state->longest, "it is too long");
    return std::make_unique<kernel>(*state, plan);
  }

  behaviour* state;
};

}  // namespace

DEVICE_TEST("attention and its gradients agree with the definition") {
  const std::vector<problem> problems{{1, 1, 8, {5}},
                                      {6, 2, 7, {9, 9}},
                                      {3, 1, 1, {70}},
                                      {2, 2, 16, {128}},
                                      {4, 2, 64, {0, 17, 1, 0, 0, 33, 2, 0}},
                                      {2, 1, 8, {3, 261, 65}},
                                      {4, 2, 8, {30, 9, 31, 12, 70, 29, 66, 10, 1, 2}}};
  for (auto* engine : paths<D>()) {
    for (const dtype type : {dtype::f32, dtype::bf16, dtype::f16}) {
      for (const problem& p : problems) check(detail::device_for<D>(), type, p, engine);
      check(detail::device_for<D>(), type, {4, 2, 16, {12, 7}}, engine, true);
    }
    if (engine != nullptr) CHECK(engine->warning() == "");
  }
}

DEVICE_TEST("a token sees neither later tokens nor other rows") {
  const problem p{4, 2, 16, {10, 0, 20, 6}};
  for (auto* engine : paths<D>()) {
    const auto given = inputs(detail::device_for<D>(), dtype::bf16, p);
    const numbers before = run(p, given, engine)[3];
    for (const array& x : given) map_into(sliced(x, 0, 25, 1), detail::formula::copy, 0.5F);
    const numbers after = run(p, given, engine)[3];
    for (i64 token = 0; token < p.tokens(); ++token) {
      CAPTURE(token);
      const auto first = before.begin() + token * 64;
      CHECK(std::equal(first, first + 64, after.begin() + token * 64) ==
            (token < 25 || token >= 30));
    }
  }
}

DEVICE_TEST("leading axes are rows, and only the inputs that ask get a gradient") {
  const auto q = random_normal<float, D>({2, 3, 5, 4, 6}, 1);
  const auto k = trainable(random_normal<float, D>({2, 3, 2, 5, 6}, 2));
  const auto v = random_normal<float, D>({2, 3, 5, 2, 6}, 3);
  const auto dy = random_normal<float, D>(q.shape(), 4);
  const auto y = causal_attention(q, transpose(k, 2, 3), v);
  backward(y, dy);
  const auto data = [](const tensor<float, D>& x) { return detail::access::of(x).value; };
  const results want = reference({4, 2, 6, std::vector<i64>(6, 5)},
                                 {data(q), data(transpose(k, 2, 3)), data(v), data(dy)});
  CHECK(y.shape() == q.shape());
  CHECK(testing::relative_error(read(data(y)), want[3]) < 2e-6);
  CHECK(testing::relative_error(read(data(transpose(k.grad(), 2, 3))), want[1]) < 2e-6);

  const auto none = trainable(zeros<bf16, D>({0, 2, 8}));
  backward(causal_attention(none, none, none, {0, 0}), zeros<bf16, D>({0, 2, 8}));
  CHECK(none.grad().shape() == none.shape());
}

DEVICE_TEST("attention's memory is linear in the length") {
  for (auto* engine : paths<D>()) {
    const auto peak = [&](i64 length) {
      const problem p{1, 1, 8, {length}};
      const auto given = inputs(detail::device_for<D>(), dtype::bf16, p);
      reset_peak_memory<D>();
      const std::size_t before = memory_usage<D>().in_use;
      run(p, given, engine);
      return memory_usage<D>().peak - before;
    };
    peak(128);  // a library's trial comes first
    CHECK(peak(1024) < peak(512) * 9 / 4);
  }
}

DEVICE_TEST("attention refuses shapes and lengths that do not fit") {
  const auto refusal = [](const shape& q, const shape& k, const shape& v,
                          const std::vector<i64>& lengths = {}) {
    return testing::message_of<usage_error>([&] {
      causal_attention(zeros<float, D>(q), zeros<float, D>(k), zeros<float, D>(v), lengths);
    });
  };
  const shape q{6, 4, 8};
  for (const shape& k : {shape{6, 3, 8}, {6, 0, 8}, {5, 2, 8}, {6, 2, 4}, {1, 6, 2, 8}})
    testing::check_mentions(refusal(q, k, k), {"causal_attention", to_string(k)});
  testing::check_mentions(refusal(q, q, {6, 2, 8}), {"causal_attention", "[6, 2, 8]"});
  testing::check_mentions(refusal({6, 8}, {6, 8}, {6, 8}), {"[..., tokens, heads, d]"});
  testing::check_mentions(refusal(q, q, q, {2, 3}), {"add up to 5", "6 tokens"});
  testing::check_mentions(refusal(q, q, q, {7, -1}), {"negative"});
}

TEST_CASE("a fused library gets packed rows in few shapes") {
  auto& place = detail::device_for<cpu<0>>();
  for (const bool ragged : {true, false}) {
    CAPTURE(ragged);
    model_library::behaviour state{.ragged = ragged};
    detail::attention_engine engine(place, std::make_unique<model_library>(state));
    const auto launches = [&](const problem& p, bool strided = false) {
      state.launches = 0;
      check(place, dtype::f16, p, &engine, strided);
      return state.launches / 2;
    };
    CHECK(launches({2, 1, 8, {130}}) == 2);  // one is the trial
    // Ragged, 5 rows are 4 and 1. Padded, they are 4 of 128 tokens and 1 of 256.
    CHECK(launches({2, 1, 8, {0, 9, 9, 0, 1, 130, 4}}, true) == 2);
    const std::size_t plans = state.built.size();
    CHECK(launches({2, 1, 8, {20, 20, 3, 129, 50}}) == 2);
    CHECK(state.built.size() == plans);
    CHECK(launches({2, 1, 8, {128, 128}}) == (ragged ? 2 : 1));
    CHECK(launches({2, 1, 8, {9, 128, 40, 7, 7, 1, 100, 2}}) == (ragged ? 2 : 1));
    CHECK(launches({2, 1, 7, {9}}) == 0);
    CHECK(engine.warning() == "");
  }
}

TEST_CASE("a fused library that is wrong or builds no plan is passed over") {
  auto& place = detail::device_for<cpu<0>>();
  const char* reasons[] = {"gradient of q", "gradient of k", "gradient of v", "result", "too long"};
  for (int fault = 0; fault < 5; ++fault) {
    model_library::behaviour state{.longest = 256, .spoiled = fault};
    detail::attention_engine engine(place, std::make_unique<model_library>(state));
    const problem p{2, 1, 8, {fault < 4 ? 9 : 257, 3}};
    check(place, dtype::bf16, p, &engine);
    testing::check_mentions(engine.warning(), {"causal_attention", "the model", reasons[fault]});
    const auto so_far = std::pair(state.launches, state.built.size());
    check(place, dtype::bf16, p, &engine);
    CHECK(so_far == std::pair(state.launches, state.built.size()));
  }
}

TEST_CASE("a fused library reads q, k and v side by side, or gets copies if it cannot") {
  auto& place = detail::device_for<cpu<0>>();
  for (const problem& p : {problem{4, 2, 8, {128, 128}}, problem{4, 2, 8, {140, 3, 20}}}) {
    const auto given = inputs(place, dtype::f16, p);
    const results want = reference(p, given);
    // Each is [tokens, 64] for q, k and v, or [tokens, 32], with 8 more columns in between.
    const auto heads = [&](const array& wide, i64 first, i64 count) {
      return detail::as_heads(sliced(wide, 1, 8 * first, 8 * count), 8);
    };
    const auto wide = [&](i64 columns) {
      return filled(place, dtype::f16, {p.tokens(), columns + 8}, NAN);
    };
    for (const bool gaps : {true, false}) {
      INFO(p.lengths.size(), " rows, gaps ", gaps);
      model_library::behaviour state{.gaps = gaps};
      detail::attention_engine engine(place, std::make_unique<model_library>(state));
      const array x = wide(64), dx = wide(64);
      const detail::attention_arrays data{.q = heads(x, 0, 4),
                                          .k = heads(x, 4, 2),
                                          .v = heads(x, 6, 2),
                                          .out = heads(wide(32), 0, 4),
                                          .d_out = heads(wide(32), 0, 4),
                                          .dq = heads(dx, 0, 4),
                                          .dk = heads(dx, 4, 2),
                                          .dv = heads(dx, 6, 2)};
      const std::array sources{data.q, data.k, data.v, data.d_out};
      for (std::size_t i = 0; i < 4; ++i) assign(sources[i], given[i]);
      detail::attention_pass pass(data, p.lengths, &engine);
      pass.forward(data);
      pass.backward(data);
      const std::array got{data.dq, data.dk, data.dv, data.out};
      for (std::size_t i = 0; i < 4; ++i)
        CHECK(testing::relative_error(read(got[i]), want[i]) < 0x1p-10);
      const detail::attention_kind used = state.built.back().kind;
      CHECK(used.strides.query == (gaps ? 72 : 32));
      CHECK(used.strides.key == (gaps && !used.ragged ? 72 : 16));
    }
  }
}

TEST_CASE("cuDNN gets only the attention that its version is known to get right") {
  using detail::cudnn_takes;
  const detail::attention_kind dense{.heads = 32, .key_heads = 8, .head_size = 128};
  auto ragged = dense;
  ragged.ragged = true;
  for (const int capability : {90, 100}) {
    CHECK(cudnn_takes(91400, capability, dense));
    CHECK(!cudnn_takes(91701, capability, ragged));
    CHECK(cudnn_takes(91800, capability, ragged));
  }
  for (const int capability : {80, 89, 120}) CHECK(!cudnn_takes(92400, capability, ragged));
  CHECK(!cudnn_takes(92400, 75, dense));

  auto short_rows = ragged;
  short_rows.one_tile = true;
  CHECK(!cudnn_takes(92301, 90, short_rows));
  CHECK(cudnn_takes(92400, 90, short_rows));

  auto large_heads = ragged;
  large_heads.head_size = 256;
  CHECK(!cudnn_takes(92400, 90, large_heads));
  large_heads.ragged = false;
  CHECK(cudnn_takes(92400, 90, large_heads));

  for (const std::size_t version : {90901U, 91000U, 91001U, 91002U})
    CHECK(cudnn_takes(version, 80, dense) == (version != 91000 && version != 91001));
}
