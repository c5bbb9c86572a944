// The depthwise causal convolution. A thread slides a window of tokens, held in registers, over one
// pack of channels. The window is cleared at the start of each sequence.
#pragma once

#include <berth/detail/backend/kernels/recurrent.hpp>
#include <berth/detail/math/elementwise.hpp>

namespace berth::detail {

/// One value for each tap and channel. The last tap is the newest token's.
template <int Width>
struct convolution_window {
  static constexpr int taps = 4;
  pack<pack<float, Width>, taps> of{};

  BERTH_INLINE void push(const pack<float, Width>& newest) {
    BERTH_UNROLL_ALWAYS
    for (int tap = 0; tap + 1 < taps; ++tap) of[tap] = of[tap + 1];
    of[taps - 1] = newest;
  }

  BERTH_INLINE pack<float, Width> weighted(const convolution_window& weights) const {
    return generate<Width>([&](int lane) {
      float sum = 0;
      BERTH_UNROLL_ALWAYS
      for (int tap = 0; tap < taps; ++tap) sum += of[tap][lane] * weights.of[tap][lane];
      return sum;
    });
  }
};

struct convolution_problem {
  static constexpr int most_taps = convolution_window<1>::taps;
  static constexpr i64 span = 32;  ///< the tokens of one thread
  sequence_table table;
  matrix_view x;
  view weight;  ///< [channels, taps]
  i64 channels, taps;
  bool silu;

  BERTH_HOST_DEVICE grid spans() const { return {divide_up(table.tokens, span), channels, span}; }

  /// A shorter filter gets zeros for the oldest tokens.
  template <int Width>
  BERTH_INLINE convolution_window<Width> weights(i64 column) const {
    convolution_window<Width> all;
    for (i64 tap = 0; tap < taps; ++tap) {
      all.push(generate<Width>([&](int lane) {
        return weight.number(smaller(column + lane, channels - 1) * taps + tap);
      }));
    }
    return all;
  }

  template <class Team>
  BERTH_INLINE void slide(const Team& team, convolution_window<Team::width>& window, i64 token,
                          i64 column) const {
    if (table.position(token) == 0) window = {};
    window.push(team.load(x.row(token) + column, channels - column));
  }

  /// The window that ends just before `token`.
  template <class Team>
  BERTH_INLINE convolution_window<Team::width> before(const Team& team, i64 token,
                                                      i64 column) const {
    convolution_window<Team::width> window;
    for (i64 at = larger<i64>(0, token - most_taps + 1); at < token; ++at)
      slide(team, window, at, column);
    return window;
  }

  template <int Width>
  BERTH_INLINE pack<float, Width> activated(const pack<float, Width>& sums) const {
    return silu ? each([](float sum) { return sum * logistic(sum); }, sums) : sums;
  }
};

struct convolution_kernel {
  BERTH_SHARED static constexpr const char* name = "causal convolution";
  static constexpr bool by_row = false;
  convolution_problem problem;
  matrix_view y;

  BERTH_HOST_DEVICE grid extent() const { return problem.spans(); }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, problem.x, y);
    f(problem.weight, 0);
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 span, i64 column) const {
    const convolution_problem& p = problem;
    const i64 first = span * convolution_problem::span;
    const i64 end = smaller(p.table.tokens, first + convolution_problem::span);
    const auto weights = p.weights<Team::width>(column);
    auto window = p.before(team, first, column);
    for (i64 token = first; token < end; ++token) {
      p.slide(team, window, token, column);
      team.store(y.row(token) + column, p.channels - column, p.activated(window.weighted(weights)));
    }
  }
};

/// Computes the activation's input again. A token's gradient is complete once the window has passed
/// it, so a thread looks a few tokens beyond its span.
struct convolution_backward_kernel {
  BERTH_SHARED static constexpr const char* name = "causal convolution backward";
  static constexpr bool by_row = false;
  convolution_problem problem;
  matrix_view dy, dx;
  float* weight_terms;  ///< optional: [spans, most taps, channels]

  BERTH_HOST_DEVICE grid extent() const { return problem.spans(); }

  template <class F>
  BERTH_HOST_DEVICE void list_operands(F f) {
    list_rows(f, problem.x, dy, dx);
    f(problem.weight, 0);
  }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 span, i64 column) const {
    constexpr int taps = convolution_problem::most_taps, width = Team::width;
    const convolution_problem& p = problem;
    const i64 first = span * convolution_problem::span, rest = p.channels - column;
    const i64 end = smaller(p.table.tokens, first + convolution_problem::span);
    const auto add_product = [](float sum, float a, float b) { return sum + a * b; };
    const auto weights = p.weights<width>(column);
    auto window = p.before(team, first, column);
    convolution_window<width> d_window, d_weights;
    for (i64 token = first; token < end + taps - 1; ++token) {
      d_window.push({});
      if (token < p.table.tokens) {
        p.slide(team, window, token, column);
        auto d_sum = team.load(dy.row(token) + column, rest);
        if (p.silu) {
          d_sum = each([](float upstream, float sum) { return upstream * gate_curve{}.slope(sum); },
                       d_sum, window.weighted(weights));
        }
        const int position = p.table.position(token);
        BERTH_UNROLL_ALWAYS
        for (int tap = 0; tap < taps; ++tap) {
          if (position + tap < taps - 1) continue;
          d_window.of[tap] = each(add_product, d_window.of[tap], d_sum, weights.of[tap]);
          if (weight_terms != nullptr && token < end)
            d_weights.of[tap] = each(add_product, d_weights.of[tap], d_sum, window.of[tap]);
        }
      }
      if (const i64 oldest = token - taps + 1; oldest >= first)
        team.store(dx.row(oldest) + column, rest, d_window.of[0]);
    }
    if (weight_terms == nullptr) return;
    BERTH_UNROLL_ALWAYS
    for (int tap = 0; tap < taps; ++tap) {
      team.store({weight_terms + ((span * taps + tap) * p.channels + column), dtype::f32}, rest,
                 d_weights.of[tap]);
    }
  }
};

/// Keeps each sequence's latest inputs, as [most taps - 1, channels]. In a decoding step it also
/// computes the result.
struct convolution_state_kernel {
  BERTH_SHARED static constexpr const char* name = "causal convolution state";
  static constexpr bool by_row = false;
  convolution_problem problem;
  state_slots states;
  matrix_view y;

  BERTH_HOST_DEVICE grid extent() const { return {problem.table.sequences, problem.channels, 8}; }

  template <class Team>
  BERTH_INLINE void operator()(const Team& team, i64 sequence, i64 column) const {
    constexpr int kept = convolution_problem::most_taps - 1;
    const convolution_problem& p = problem;
    const i64 rest = p.channels - column;
    convolution_window<Team::width> window;
    if (states.resumed != nullptr) {
      for (i64 i = 0; i < kept; ++i)
        window.push(team.load(states.of(sequence) + (i * p.channels + column), rest));
      window.push(team.load(p.x.row(sequence) + column, rest));
      team.store(y.row(sequence) + column, rest,
                 p.activated(window.weighted(p.weights<Team::width>(column))));
    } else {
      window = p.before(team, p.table.first_token(p.table.first_chunk(sequence + 1)), column);
    }
    for (i64 copy = 0; copy < states.copies; ++copy) {
      BERTH_UNROLL_ALWAYS
      for (int i = 0; i < kept; ++i)
        team.store(states.of(sequence, copy) + (i * p.channels + column), rest, window.of[i + 1]);
    }
  }
};

}  // namespace berth::detail
