// What the losses promise besides their values: errors, memory, and how gradients combine.
#include "batch.hpp"

#include <berth/loss/detail/workspace.hpp>

namespace {

using namespace berth;
using namespace testing;
using namespace testing::losses;

constexpr loss_path both_paths[] = {loss_path::row_pass, loss_path::epilogue};

/// The most bytes that `work` adds to those in use.
template <class D>
std::size_t peak_of(const std::function<void()>& work) {
  reset_peak_memory<D>();
  const std::size_t before = memory_usage<D>().in_use;
  work();
  return memory_usage<D>().peak - before;
}

/// Checks that the next synchronization reports a fault with these words, and then reads the loss.
template <class D>
bool is_nan_after_fault(const tensor<float, D>& loss, const std::vector<std::string>& words) {
  check_mentions(message_of([] { synchronize<D>(); }), words);
  return std::isnan(to_scalar(loss));
}

}  // namespace

DEVICE_TEST("a label outside the vocabulary is named, and the next loss is right") {
  batch<float, D> b(4);
  const float good = to_scalar(b.fused());
  for (const int bad : {300, -1, 131'072}) {
    const auto labels = from_vector<std::int32_t, D>({0, -100, bad, 301});
    const std::string words = "label " + std::to_string(bad) + " at row 2 is outside";
    CHECK(is_nan_after_fault(cross_entropy(b.logits(), labels), {"cross_entropy", words, "300"}));
    for (const loss_path path : both_paths) {
      const auto loss = linear_cross_entropy(b.hidden, b.weight, labels,
                                             {.shift = true, .counted_rows = 3, .path = path});
      CHECK(is_nan_after_fault(loss, {"linear_cross_entropy", words}));
    }
  }
  const auto wide = from_vector<int64_t, D>({0, 1, 2, (int64_t{1} << 32) + 1});
  check_mentions(message_of([&] { to_vector(token_log_probs(b.hidden, b.weight, wide)); }),
                 {"token_log_probs", "label 4294967297 at row 3"});
  CHECK(to_scalar(b.fused()) == good);
}

DEVICE_TEST("a count that the labels contradict is an error") {
  const batch<float, D> b;
  for (const int64_t rows : {0, 8}) {
    CHECK(is_nan_after_fault(b.fused({.counted_rows = rows}),
                             {"counted_rows is " + std::to_string(rows), "9 labels count"}));
  }
  CHECK(is_nan_after_fault(b.fused({.n_items = 0}), {"n_items is 0", "9 labels count"}));
  CHECK(is_nan_after_fault(b.fused({.n_items = full<int64_t, D>({}, -2)}), {"n_items is -2"}));
}

DEVICE_TEST("bad shapes and options are refused by name") {
  const batch<float, D> b;
  const auto floats = [](const shape& extents) { return ones<float, D>(extents); };
  const auto refuses = [](const std::string& words, const std::function<void()>& call) {
    check_mentions(message_of(call), {words});
  };
  const std::pair<const char*, loss_options<D>> options[] = {
      {"label_smoothing 1.5", {.label_smoothing = 1.5F}},
      {"softcap -1", {.softcap = -1}},
      {"z_loss -1", {.z_loss = -1}},
      {"logit_scale inf", {.logit_scale = HUGE_VALF}},
      {"counted_rows -1", {.counted_rows = -1}},
      {"n_items -1", {.n_items = -1}},
      {"n_items has shape", {.n_items = floats({2})}},
      {"n_items divides a mean", {.reduction = reduction::sum, .n_items = 3}},
      {"loss_scale -2", {.loss_scale = -2}},
      {"class_weight has shape", {.class_weight = floats({299})}},
      {"token_weight has shape", {.token_weight = floats({12, 1})}},
      {"token_weight gets no gradient", {.token_weight = trainable(floats({12}))}},
      {"bias has shape", {.bias = floats({8})}},
      {"workspace_bytes is 100, but a single row needs", {.workspace_bytes = 100}},
      {"the epilogue path takes neither", {.softcap = 1, .path = loss_path::epilogue}}};
  for (const auto& entry : options)
    refuses(std::string("linear_cross_entropy: ") + entry.first, [&] { b.fused(entry.second); });

  const std::pair<const char*, loss_buffers<float, D>> buffers[] = {
      {"loss has shape", {.loss = floats({12})}},
      {"upstream has shape", {.upstream = floats({12})}},
      {"d_input has shape", {.d_input = floats({8, 12})}},
      {"d_input needs dense", {.d_input = transpose(floats({8, 12}))}},
      {"d_weight has shape", {.d_weight = floats({8, 300})}},
      {"repeats its elements", {.d_weight = expand(floats({1, 8}), {300, 8})}},
      {"d_bias is given, but no bias", {.d_bias = floats({300})}}};
  for (const auto& entry : buffers)
    refuses(entry.first,
            [&] { linear_cross_entropy_into(b.hidden, b.weight, b.labels, entry.second); });

  const auto z = floats({12, 300});
  refuses("the labels need", [&] { cross_entropy(floats({11, 300}), b.labels); });
  refuses("the logits are a scalar", [&] { cross_entropy(floats({}), b.labels); });
  refuses("a vocabulary of 0", [&] { cross_entropy(floats({12, 0}), b.labels); });
  refuses("only the fused loss has the epilogue",
          [&] { cross_entropy(z, b.labels, {.path = loss_path::epilogue}); });
  refuses("only the fused loss has a d_weight",
          [&] { cross_entropy_into(z, b.labels, {.d_weight = z}); });
  refuses("[vocabulary, hidden]", [&] { linear_cross_entropy(z, b.weight, b.labels); });
  refuses("a log-probability takes no",
          [&] { token_log_probs(b.hidden, b.weight, b.labels, {.z_loss = 1}); });
  CHECK(std::isfinite(to_scalar(b.fused())));
}

DEVICE_TEST(
    "logits that are moved in cost no memory, and shared or wrapped ones stay as they are") {
  const batch<float, D> b(12, 2000);
  constexpr std::size_t bytes = sizeof(float) * 12 * 2000;
  for (const reduction reduce : {reduction::mean, reduction::none}) {
    const auto peak_with = [&](tensor<float, D> logits) {
      return peak_of<D>([&] {
        backward(sum(cross_entropy(std::move(logits), b.labels, {.reduction = reduce})));
      });
    };
    const auto kept = detach(b.logits());
    const auto before = to_vector(kept);
    auto alone = trainable(clone(kept));
    CHECK(peak_with(std::move(alone)) < bytes / 100);
    CHECK(peak_with(trainable(kept)) >= bytes);
    CHECK(peak_with(trainable(wrap<D>(kept.mutable_data(), kept.shape()))) >= bytes);
    CHECK(to_vector(kept) == before);
  }
  backward(cross_entropy(b.logits(), b.labels));
  const numbers overwritten = b.take_gradients();
  backward(b.fused());
  CHECK(relative_error(overwritten, b.take_gradients()) < 1e-5);
}

DEVICE_TEST("the workspace holds its budget, whatever the number of rows") {
  constexpr std::size_t budget = 20'000;
  for (const int64_t rows : {24, 96}) {
    const batch<float, D> b(rows, 1031);
    // Labels and losses take a few words a token. They are not scratch, and do grow.
    const auto allowed = budget + 16 * static_cast<std::size_t>(rows) + 1024;
    for (const loss_path path : both_paths) {
      loss_options<D> options{.workspace_bytes = budget, .path = path};
      const loss_buffers<float, D> trained{.d_input = empty<float, D>({rows, 8}),
                                           .d_weight = empty<float, D>({1031, 8})};
      for (const auto& buffers : {trained, {.d_input = empty<float, D>({rows, 8})}}) {
        const std::size_t peak = peak_of<D>(
            [&] { linear_cross_entropy_into(b.hidden, b.weight, b.labels, buffers, options); });
        CHECK((peak > budget / 2 && peak <= allowed));
        options.counted_rows = rows * 3 / 4;
      }
      CHECK(peak_of<D>([&] {
              backward(sum(token_log_probs(b.hidden, detach(b.weight), b.labels, options)));
            }) <= allowed + sizeof(float) * static_cast<std::size_t>(rows * 8));
    }
  }
  for (const bool epilogue : {false, true}) {
    for (const int64_t rows : {8192, 100'000, 1 << 24}) {
      const detail::fused_problem problem{.rows = rows,
                                          .depth = 4096,
                                          .vocabulary = 128'256,
                                          .type = dtype::bf16,
                                          .epilogue = epilogue,
                                          .d_hidden = true,
                                          .d_weight = true};
      CHECK(detail::plan_chunks("", problem, detail::gpu_tuning, 0).rows <= 4096);
    }
  }
}

DEVICE_TEST("ignored rows take no room among the logits when their number is given") {
  const batch<float, D> b(12, 2000);
  const no_grad off;
  CHECK(peak_of<D>([&] { b.fused(); }) >= sizeof(float) * 12 * 2000);
  CHECK(peak_of<D>([&] { b.fused({.counted_rows = 9}); }) < sizeof(float) * 10 * 2000);
}

DEVICE_TEST("evaluation makes no gradient, and gives the loss of training") {
  const batch<float, D> b(4, 500, 64);
  const auto logits = b.logits();
  const float trained = to_scalar(b.fused());
  const no_grad off;
  CHECK(peak_of<D>([&] { cross_entropy(logits, b.labels); }) < 200);
  for (const loss_path path : both_paths) {
    tensor<float, D> loss;
    CHECK(peak_of<D>([&] { loss = b.fused({.path = path}); }) < sizeof(float) * 4 * 512 + 400);
    CHECK(!loss.requires_grad());
    CHECK(to_scalar(loss) == doctest::Approx(trained).epsilon(1e-6));
  }
}

DEVICE_TEST("a loss that is scaled, or added to another, gets the right gradient") {
  const batch<float, D> b;
  backward(b.fused());
  const numbers once = b.take_gradients();
  for (const loss_path path : both_paths) {
    backward(b.fused({.path = path}) * -0.25F);
    CHECK(relative_error(b.take_gradients(-0.25), once) < 1e-5);
    const auto twice = b.fused({.path = path});
    backward(twice + twice + 3.0F * cross_entropy(b.logits(), b.labels));
    CHECK(relative_error(b.take_gradients(5), once) < 1e-5);
  }
}

DEVICE_TEST("micro-batches with n_items on the device add up to the whole batch") {
  const batch<float, D> b;
  const auto whole = b.fused();
  backward(whole);
  const numbers want = b.take_gradients();
  float total = 0;
  for (const int64_t first : {0, 5, 10}) {
    const int64_t last = std::min<int64_t>(first + 5, 12);
    const auto loss =
        linear_cross_entropy(slice(b.hidden, 0, first, last), b.weight,
                             slice(b.labels, 0, first, last), {.n_items = full<int, D>({1}, 9)});
    backward(loss);
    total += to_scalar(loss);
  }
  CHECK(total == doctest::Approx(to_scalar(whole)).epsilon(1e-6));
  CHECK(relative_error(b.take_gradients(), want) < 1e-5);
}

DEVICE_TEST("accumulate_into_grad needs no second dW, and reports a loss that is then scaled") {
  const batch<float, D> b(4, 500, 64);
  backward(b.fused());
  const numbers once = b.take_gradients();
  for (const loss_path path : both_paths) {
    const loss_options<D> options{.accumulate_into_grad = true, .path = path};
    backward(b.fused(options));
    CHECK(peak_of<D>([&] { backward(b.fused(options)); }) < sizeof(float) * 500 * 64 / 4);
    CHECK(relative_error(b.take_gradients(2), once) < 1e-5);
    backward(b.fused(options) * 2.0F);
    check_mentions(message_of([] { synchronize<D>(); }), {"must not be scaled", "loss_scale"});
    b.take_gradients();
  }
}

DEVICE_TEST("buffers are overwritten, or added to") {
  const batch<float, D> b;
  const auto logits = b.logits();
  const auto bias = random_normal<float, D>({300}, 3);
  for (const int way : {0, 1, 2, 3, 4}) {  // given logits; then both paths, masked and compacted
    CAPTURE(way);
    loss_options<D> options{.reduction = way % 2 == 0 ? reduction::none : reduction::mean};
    const std::vector parts{full<float, D>(way % 2 == 0 ? shape{12} : shape{}, NAN),
                            full<float, D>({12, way == 0 ? 300 : 8}, NAN),
                            full<float, D>({300, 8}, way == 0 ? 0 : NAN),
                            full<float, D>({300}, way < 3 ? NAN : 0)};
    loss_buffers<float, D> buffers{.loss = parts[0], .d_input = parts[1]};
    if (way > 0) buffers.d_weight = parts[2];
    if (way < 3) buffers.d_bias = parts[3];
    if (way < 3) options.bias = bias;
    if (way >= 3) options.path = loss_path::epilogue;
    if (way % 2 == 0) options.counted_rows = 10;
    std::vector<numbers> once;
    for (const bool accumulate : {false, true}) {
      buffers.accumulate = accumulate;
      if (way == 0)
        cross_entropy_into(logits, b.labels, buffers, options);
      else
        linear_cross_entropy_into(b.hidden, b.weight, b.labels, buffers, options);
      for (const auto& part : parts) once.push_back(numbers_of(part, accumulate ? 2 : 1));
    }
    for (std::size_t i = 0; i < 4; ++i) CHECK(relative_error(once[i + 4], once[i]) < 1e-6);
  }
}

DEVICE_TEST("running out of memory leaves the caller's buffers as they were") {
  const batch<float, D> b;
  const auto d_weight = ones<float, D>({300, 8});
  const std::size_t limit = memory_usage<D>().limit;
  set_memory_limit<D>(memory_usage<D>().in_use + 4000);
  CHECK_THROWS_AS(linear_cross_entropy_into(b.hidden, b.weight, b.labels, {.d_weight = d_weight}),
                  out_of_memory);
  set_memory_limit<D>(limit);
  CHECK(numbers_of(d_weight) == numbers(2400, 1));
}

DEVICE_TEST("token_log_probs is log_softmax at the label, under a nonlinear objective too") {
  const batch<float, D> b;
  numbers chosen(std::size_t{12} * 300);
  std::size_t row = 0;
  for (const int64_t label : to_vector(b.labels)) {
    if (label >= 0) chosen[row * 300 + static_cast<std::size_t>(label)] = 1;
    ++row;
  }
  const auto want = sum(log_softmax(b.logits() * 0.5F) * tensor_of<float, D>(chosen, {12, 300}), 1);
  backward(sum(exp(want)));
  const numbers gradients = b.take_gradients();
  for (const loss_path path : both_paths) {
    const auto got =
        token_log_probs(b.hidden, b.weight, b.labels, {.logit_scale = 0.5F, .path = path});
    backward(sum(exp(got)));
    CHECK(relative_error(numbers_of(got), numbers_of(want)) < 1e-6);
    CHECK(relative_error(b.take_gradients(), gradients) < 1e-5);
  }
}

DEVICE_TEST("a head that is not a leaf still sums its gradient in float") {
  // 600 chunks of one row each add the same amount. A sum in bf16 would stall near 256 of them.
  const auto head = trainable(zeros<float, D>({2, 8}));
  backward(sum(linear_cross_entropy(
      ones<bf16, D>({600, 8}), cast<bf16>(head), zeros<int, D>({600}),
      {.reduction = reduction::none, .workspace_bytes = 200, .path = loss_path::row_pass})));
  CHECK(to_vector(head.grad())[0] == -300);
}

CONDITIONAL_GPU_TEST("no loss waits on the host") {
  if (!is_simulated()) return skip("only the simulated runtime counts waits");
  const batch<float, gpu<0>> b;
  const batch<bf16, gpu<0>> narrow;
  const auto n_items = full<int64_t, gpu<0>>({}, 20);
  const long before = simulator::host_waits();
  backward(cross_entropy(b.logits(), b.labels, {.n_items = n_items}));
  for (const loss_path path : both_paths) {
    backward(b.fused({.n_items = n_items, .counted_rows = 9, .path = path}));
    backward(narrow.fused({.n_items = n_items, .counted_rows = 9, .path = path}));
  }
  CHECK(simulator::host_waits() == before);
}
