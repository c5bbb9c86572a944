// The code that cuts, pads, checks and falls back, against a model of a fused library.
#include <berth/detail/backend/cuda/cudnn_support.hpp>
#include <berth/detail/backend/reduce.hpp>

#include "attention_problem.hpp"

using namespace attention_tests;

namespace {

/// A library that holds its caller to the interface, and computes by the blocked path.
struct model_library final : detail::attention_library {
  struct behaviour {
    bool ragged = true;
    bool gaps = true;       ///< whether it takes arrays with gaps between their tokens
    i64 longest = 1 << 20;  ///< it cannot build a longer plan
    int spoiled = -1;       ///< which of `results` has one wrong token
    std::vector<detail::attention_plan> built{};
    int launches = 0, backward_passes_built = 0;
    bool builds_backward = true;
  };

  struct kernel final : detail::attention_kernel {
    kernel(behaviour& shared, const detail::attention_plan& own) : state(&shared), plan(own) {}

    void check_layout(const detail::attention_arrays& data) const {
      using arrays = detail::attention_arrays;
      for (const auto member : {&arrays::q, &arrays::k, &arrays::v, &arrays::out, &arrays::d_out,
                                &arrays::dq, &arrays::dk, &arrays::dv}) {
        if (const array& x = data.*member)
          CHECK(x.strides == shape{plan.kind.strides.of(member), plan.kind.head_size, 1});
      }
      for (const array* x :
           {&data.q, &data.k, &data.v, &data.out, &data.d_out, &data.dq, &data.dk, &data.dv,
            &data.query_starts, &data.key_starts, &data.result_starts, &data.statistics,
            &data.statistic_starts, &data.query_lengths, &data.key_lengths})
        CHECK(reinterpret_cast<std::uintptr_t>(x->read().data) % 16 == 0);
      CHECK(plan.kind.one_tile == (plan.kind.ragged && plan.length.queries == 128));
      CHECK((plan.length.queries % 128 == 0 && plan.length.keys % 128 == 0));
      CHECK(data.statistics.extents == shape{plan.all.queries, plan.kind.heads});
      CHECK((data.q.extents[0] <= plan.all.queries && data.k.extents[0] <= plan.all.keys));
    }

    /// The sequences as they lie in the arrays. Padding that is masked forms sequences of its own,
    /// one of queries and one of keys, so that it meets nothing.
    detail::blocked_attention<> pass(const detail::attention_arrays& data) const {
      check_layout(data);
      detail::sequence_lengths sequences;
      numbers queries{0}, keys{0};
      for (std::size_t i = 0; i < static_cast<std::size_t>(plan.sequences); ++i) {
        detail::token_counts sequence = plan.length;
        if (plan.kind.masked) {
          sequence = {static_cast<i64>(values_of(data.query_lengths).at(i)),
                      static_cast<i64>(values_of(data.key_lengths).at(i))};
        }
        CHECK((sequence.queries >= 1 && sequence.queries <= plan.length.queries));
        CHECK((sequence.keys >= (plan.kind.rule.causal ? sequence.queries : 1) &&
               sequence.keys <= plan.length.keys));
        CHECK((plan.kind.crossed || sequence.keys == sequence.queries));
        sequences.push_back(sequence);
        if (!plan.kind.ragged)
          sequences.insert(sequences.end(), {{plan.length.queries - sequence.queries, 0},
                                             {0, plan.length.keys - sequence.keys}});
        queries.push_back(queries.back() + static_cast<double>(sequence.queries));
        keys.push_back(keys.back() + static_cast<double>(sequence.keys));
      }
      REQUIRE(detail::sum_of(sequences) ==
              detail::token_counts{data.q.extents[0], data.k.extents[0]});
      const auto check_starts = [&](const array& table, numbers starts, i64 step) {
        for (double& start : starts) start *= static_cast<double>(step);
        CHECK(values_of(table) == starts);
      };
      if (plan.kind.ragged) {
        check_starts(data.query_starts, queries, data.q.strides[0]);
        check_starts(data.key_starts, keys, data.k.strides[0]);
        check_starts(data.result_starts, queries, data.out.strides[0]);
        check_starts(data.statistic_starts, queries, plan.kind.heads);
      }
      return {data.q.place(), sequences, plan.kind.rule};
    }

    /// The statistics of the launch's own tokens, as [sequences or 1, queries, heads].
    array statistics_in(const detail::attention_arrays& data) const {
      const array own = sliced(data.statistics, 0, 0, data.q.extents[0]);
      if (plan.kind.ragged) return reshaped(own, {1, own.extents[0], plan.kind.heads});
      return transposed(reshaped(own, {plan.sequences, plan.kind.heads, plan.length.queries}));
    }

    /// Returns the log-sum-exp, in the shape of the statistics.
    array attend(detail::attention_arrays data) const {
      data.lse = allocate(data.q.place(), dtype::f32, detail::leading(data.q.extents));
      pass(data).forward(data);
      return reshaped(data.lse, statistics_in(data).extents);
    }

    void spoil(int which, const array& x) const {
      if (which == state->spoiled) map_into(sliced(x, 0, 1, 1), detail::formula::copy, 1.0F);
    }

    void forward(const detail::attention_arrays& data) override {
      ++state->launches;
      assign(statistics_in(data), attend(data));
      spoil(3, data.out);
      if (state->spoiled == 4)  // as a logarithm to base 2
        map_into(statistics_in(data), detail::formula::multiply, statistics_in(data), 1.4427F);
    }

    void build_backward() override {
      detail::require<device_error>(state->builds_backward, "it has no backward pass");
      CHECK(!std::exchange(has_backward, true));
      ++state->backward_passes_built;
    }

    void backward(const detail::attention_arrays& data) override {
      CHECK(has_backward);
      ++state->launches;
      // As in flash attention, d_out . out comes from the given `out`, whatever that holds.
      detail::attention_arrays own = data;
      const i64 size = plan.kind.head_size;
      own.out = detail::as_heads(allocate_strided(data.q.place(), data.q.type, data.q.extents[0],
                                                  plan.kind.heads * size, data.out.strides[0]),
                                 size);
      const array lse = attend(own);
      if (state->spoiled != 4) CHECK(values_of(lse) == values_of(statistics_in(data)));
      const array gap = map(detail::formula::subtract, copied(own.out, dtype::f32), data.out);
      own.d_lse = reshaped(sum_to(map(detail::formula::multiply, gap, data.d_out),
                                  {data.q.extents[0], plan.kind.heads, 1}),
                           detail::leading(data.q.extents));
      pass(own).backward(own);
      spoil(0, data.dq);
      spoil(1, data.dk);
      spoil(2, data.dv);
    }

    behaviour* state;
    detail::attention_plan plan;
    bool has_backward = false;
  };

  explicit model_library(behaviour& shared) : state(&shared) {}
  std::string name() const override { return "the model"; }
  bool takes(const detail::attention_kind& kind) const override {
    return kind.head_size % 8 == 0 && (state->ragged || !kind.ragged) &&
           (state->gaps || kind.strides.query == kind.heads * kind.head_size);
  }
  std::unique_ptr<detail::attention_kernel> build(const detail::attention_plan& plan) override {
    state->built.push_back(plan);
    detail::require<device_error>(plan.length.queries <= state->longest, "it is too long");
    return std::make_unique<kernel>(*state, plan);
  }

  behaviour* state;
};

}  // namespace

TEST_CASE("a fused library gets packed sequences in few shapes") {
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
    // Ragged, 5 sequences are 4 and 1. Padded, they are 4 of 128 tokens and 1 of 256.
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

TEST_CASE("a fused library's backward pass is built only once a graph is recorded") {
  auto& place = detail::device_for<cpu<0>>();
  const problem p{2, 1, 8, {130, 4}};
  const auto given = inputs(place, dtype::f16, p);
  for (const bool builds : {true, false}) {
    model_library::behaviour state{.builds_backward = builds};
    detail::attention_engine engine(place, std::make_unique<model_library>(state));
    const auto forward_launches = [&] {
      const detail::recording_scope off(false);
      state.launches = 0;
      attention_node("attention", {given[0], given[1], given[2]}, p.sequences(), p.rule(), &engine);
      return state.launches;
    };
    CHECK(forward_launches() == 2);  // one is the trial
    CHECK((state.backward_passes_built == 0 && engine.warning().empty()));
    check(place, dtype::f16, p, &engine);
    CHECK(state.backward_passes_built == (builds ? 2 : 0));
    CHECK(engine.warning().empty() == builds);
    CHECK(forward_launches() == 1);
  }
}

TEST_CASE("within a job's bounds there is one ragged plan for each power of two of sequences") {
  auto& place = detail::device_for<cpu<0>>();
  model_library::behaviour state;
  detail::attention_engine engine(place, std::make_unique<model_library>(state));
  const detail::scoped_value bounds(detail::pass_context::current().attention, {300, 600});
  for (const std::vector<i64>& lengths : std::vector<std::vector<i64>>{
           {130}, {300}, {129, 3}, {260, 270, 5}, {5, 9, 140}, {1, 140, 150, 2, 3, 4, 131}})
    check(place, dtype::f16, {2, 1, 8, lengths}, &engine);
  CHECK(state.built.size() == 1 + 3);  // the trial's, and those for 1, 2 and 4 sequences
  check(place, dtype::f16, {2, 1, 8, {520, 1}}, &engine);  // beyond the bounds
  CHECK(state.built.size() == 5);
}

TEST_CASE("a fused library that is wrong or builds no plan is passed over") {
  auto& place = detail::device_for<cpu<0>>();
  const char* reasons[] = {"gradient of q", "gradient of k", "gradient of v", "result", "too long"};
  for (int fault = 0; fault < 5; ++fault) {
    model_library::behaviour state{.longest = 256, .spoiled = fault};
    detail::attention_engine engine(place, std::make_unique<model_library>(state));
    const problem p{2, 1, 8, {fault < 4 ? 9 : 257, 3}};
    check(place, dtype::bf16, p, &engine);
    testing::check_mentions(engine.warning(), {"attention", "the model", reasons[fault]});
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
      INFO(p.lengths.size(), " sequences, gaps ", gaps);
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
      detail::attention_pass pass(data, p.sequences(), p.rule(), &engine);
      pass.forward(data);
      pass.backward(data);
      const std::array got{data.dq, data.dk, data.dv, data.out};
      for (std::size_t i = 0; i < 4; ++i)
        CHECK(testing::relative_error(values_of(got[i]), want[i]) < 0x1p-10);
      const detail::attention_kind used = state.built.back().kind;
      CHECK(used.strides.query == (gaps ? 72 : 32));
      CHECK(used.strides.key == (gaps && !used.ragged ? 72 : 16));
    }
  }
}

TEST_CASE("a fused library gets the options, and the lengths where padding needs a mask") {
  auto& place = detail::device_for<cpu<0>>();
  const std::vector<problem> problems = problems_with_options();
  for (const bool ragged : {true, false}) {
    model_library::behaviour state{.ragged = ragged};
    detail::attention_engine engine(place, std::make_unique<model_library>(state));
    for (std::size_t i = 0; i < problems.size(); ++i) {
      INFO("problem ", i, ", ragged ", ragged);
      state.launches = 0;
      check(place, dtype::bf16, problems[i], &engine);
      // In the others a query may see no key.
      CHECK((state.launches > 0) == (i < 9 || i == 12));
    }
    CHECK(engine.warning() == "");
  }
}

TEST_CASE("a fused library gives the log-sum-exp and its gradients, or is passed over") {
  auto& place = detail::device_for<cpu<0>>();
  for (const model_library::behaviour& given :
       {model_library::behaviour{}, {.ragged = false}, {.spoiled = 4}}) {
    model_library::behaviour state = given;
    detail::attention_engine engine(place, std::make_unique<model_library>(state));
    for (const std::vector<i64>& lengths : {std::vector<i64>{128, 128}, {140, 3, 20}}) {
      state.launches = 0;
      check(place, dtype::bf16,
            {.heads = 2, .key_heads = 1, .size = 8, .lengths = lengths, .lse = true}, &engine);
      CHECK(state.launches > 0);
    }
    if (state.spoiled == 4)
      testing::check_mentions(engine.warning(), {"log-sum-exp"});
    else
      CHECK(engine.warning() == "");
  }
}

TEST_CASE("cuDNN gets the options that it has") {
  const auto takes = [](const detail::attention_rule& rule, bool crossed = false,
                        std::size_t version = 91900) {
    return detail::cudnn_takes(
        version, 80,
        {.heads = 8, .key_heads = 8, .head_size = 64, .rule = rule, .crossed = crossed});
  };
  CHECK(takes({.causal = false, .scale = 0.5F}, true));
  CHECK(takes({.window = 4096}, true));
  CHECK(!takes({.window = 4096}, true, 90900));
  CHECK(!takes({.causal = false, .window = 64}));
  CHECK(!takes({.softcap = 50}));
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

  auto short_sequences = ragged;
  short_sequences.one_tile = true;
  CHECK(!cudnn_takes(92301, 90, short_sequences));
  CHECK(cudnn_takes(92400, 90, short_sequences));

  auto large_heads = ragged;
  large_heads.head_size = 256;
  CHECK(!cudnn_takes(92400, 90, large_heads));
  large_heads.ragged = false;
  CHECK(cudnn_takes(92400, 90, large_heads));

  for (const std::size_t version : {90901U, 91000U, 91001U, 91002U})
    CHECK(cudnn_takes(version, 80, dense) == (version != 91000 && version != 91001));
}
