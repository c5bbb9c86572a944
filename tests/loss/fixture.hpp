// PyTorch's float64 results for the losses, and how closely each element type must meet them.
#pragma once

#include <berth/io/safetensors.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <numeric>

#include "harness.hpp"

namespace testing::losses {

using namespace berth;

using loss_runner = std::function<loss_result(const loss_case&, const loss_route&)>;

struct fixture {
  nlohmann::json entry;
  loss_case c;
  loss_result want;
  numbers token_loss, argmax_gap;
  double largest_product = 0;  ///< of the scaled logits that a GEMM makes

  explicit fixture(nlohmann::json description) : entry(std::move(description)) {
    const safetensors_file file(fixtures() / "loss" / entry.at("file").get<std::string>());
    const auto read = [&](const char* name) {
      if (!file.contains(name)) return numbers{};
      if (file.dtype_of(name) == "I64") return doubles(file.raw<std::int64_t>(name));
      return file.dtype_of(name) == "F64" ? file.raw<double>(name) : doubles(file.raw<float>(name));
    };
    const bool fused = file.contains("weight");
    c.batch = file.shape_of("labels")[0];
    c.length = file.shape_of("labels")[1];
    c.vocabulary = fused ? file.shape_of("weight")[0] : file.shape_of("logits")[2];
    c.depth = fused ? file.shape_of("weight")[1] : 0;
    c.input = read(fused ? "hidden" : "logits");
    c.weight = read("weight");
    c.bias = read("bias");
    c.class_weight = read("class_weight");
    c.token_weight = read("token_weight");
    c.upstream = read("upstream");
    c.labels = file.raw<std::int64_t>("labels");
    const std::string reduce = entry.at("reduction");
    c.reduction =
        reduce == "mean" ? reduction::mean : (reduce == "sum" ? reduction::sum : reduction::none);
    c.ignore_index = entry.at("ignore_index");
    c.shift = entry.at("shift");
    if (!entry.at("n_items").is_null()) c.n_items = entry["n_items"].get<std::int64_t>();
    if (!entry.at("softcap").is_null()) c.softcap = entry["softcap"];
    c.smoothing = entry.at("label_smoothing");
    c.z_loss = entry.at("z_loss");
    c.logit_scale = entry.at("logit_scale");

    token_loss = read("token_loss");
    argmax_gap = read("argmax_gap");
    want.loss = c.reduction == reduction::none ? token_loss : read("loss");
    want.d_input = read(fused ? "d_hidden" : "d_logits");
    want.d_weight = read("d_weight");
    want.d_bias = read("d_bias");
    want.lse = read("lse");
    want.argmax = read("argmax");
    want.counted = entry.at("counted_tokens");
    for (auto x = c.input.begin(); fused && x != c.input.end(); x += c.depth) {
      for (auto w = c.weight.begin(); w != c.weight.end(); w += c.depth) {
        const double product = std::inner_product(x, x + c.depth, w, 0.0);
        largest_product = std::max(largest_product, std::abs(c.logit_scale * product));
      }
    }
  }

  /// `float32_error` is one sample of PyTorch's own error, and may be 0 by luck. So float gets 4
  /// times that and 16 roundings of the largest value. `relative` and `absolute` are for 16 bits.
  void check(const char* name, const numbers& got, const numbers& expected, double relative,
             double absolute = 0) const {
    const double allowed = 4 * entry.at("float32_error").value(name, 0.0) + absolute +
                           (16 * 0x1p-24 + relative) * largest_finite(expected);
    INFO(std::string(name));
    CHECK(largest_error(got, expected) <= allowed);
  }

  /// 16-bit types round a gradient at most three times. The fused row pass also rounds each logit,
  /// which moves a token's loss by as much, and its probabilities by that share.
  void run(const loss_runner& runner, dtype type, const loss_route& route,
           bool per_token = false) const {
    const double rounding = type == dtype::f32 ? 0 : (type == dtype::bf16 ? 0x1p-8 : 0x1p-11);
    const double moved = route.path == loss_path::epilogue ? 0 : rounding * largest_product;
    loss_case asked = c;
    if (per_token) {
      asked.reduction = reduction::none;
      asked.n_items.reset();
    }
    const loss_result got = runner(asked, route);
    const double terms = asked.reduction == reduction::sum ? static_cast<double>(want.counted) : 1;
    check(asked.reduction == reduction::none ? "token_loss" : "loss", got.loss,
          per_token ? token_loss : want.loss, 0, moved * terms);
    if (asked.reduction == c.reduction) {
      const double share = 3 * rounding + moved;
      check(c.fused() ? "d_hidden" : "d_logits", got.d_input, want.d_input, share);
      if (!route.frozen) check("d_weight", got.d_weight, want.d_weight, share);
      if (!route.frozen) check("d_bias", got.d_bias, want.d_bias, share);
    }
    if (!route.describe) return;
    check("lse", got.lse, want.lse, 0, moved);
    // Only given logits keep their ties exactly.
    const double blur = 2 * moved + 0x1p-20 * largest_finite(want.lse);
    for (std::size_t t = 0; t < want.argmax.size(); ++t) {
      if (argmax_gap[t] > blur || (!c.fused() && c.softcap == 0))
        CHECK(got.argmax.at(t) == want.argmax[t]);
    }
  }

  bool is_log_probability() const {
    return c.fused() && c.smoothing == 0 && c.z_loss == 0 && c.class_weight.empty() &&
           c.token_weight.empty();
  }
};

/// Runs every fixture on both paths: with a graph and without, and frozen with a loss a token. With
/// `brief`, the fixtures take turns at these three.
inline void check_fixtures(dtype type, const loss_runner& runner, bool brief = false) {
  const auto path = fixtures() / "loss" / "cases.json";
  std::ifstream list(path);
  REQUIRE_MESSAGE(list.is_open(), "cannot open ", path.string());
  const auto cases = nlohmann::json::parse(list);
  REQUIRE(!cases.empty());
  int turn = 0;
  for (const auto& entry : cases) {
    const fixture f(entry);
    const std::string name = entry.at("name");
    const auto due = [&, own = turn++ % 3](int route) { return !brief || route == own; };
    for (const loss_path way : {loss_path::row_pass, loss_path::epilogue}) {
      const bool row_pass = way == loss_path::row_pass;
      if (!row_pass && (!f.c.fits_epilogue() || type == dtype::f16)) continue;
      INFO(name, " in ", type, row_pass ? ", row pass" : ", epilogue");
      if (due(0)) f.run(runner, type, {.path = way});
      if (due(1))
        f.run(runner, type, {.path = way, .graph_free = true, .counted_rows = f.want.counted});
      if (due(2))
        f.run(runner, type,
              {.path = way,
               .describe = row_pass,
               .frozen = true,
               .as_log_probs = f.is_log_probability()},
              true);
      if (due(0) && f.is_log_probability() && f.c.reduction == reduction::none)
        f.run(runner, type, {.path = way, .as_log_probs = true});
    }
  }
}

template <class T, class D>
void check_fixtures(const loss_calls<T, D>& calls, bool brief = false) {
  check_fixtures(
      dtype_of<T>,
      [&](const loss_case& c, const loss_route& route) { return run_loss(c, route, calls); },
      brief);
}

}  // namespace testing::losses
