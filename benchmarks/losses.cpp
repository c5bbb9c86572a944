// The losses, forward and backward, beside their floors.
//   losses [--device cpu:0|cuda:0] [--only WORDS] [--rounds N] [--shrink N] [--list] [--serve]
// --only picks the cases whose title has those words. --shrink divides every size, to try the
// program out. --list prints each case as JSON, and --serve lets loss_peers.py take the turns.
#include <berth/detail/backend/multiply.hpp>
#include <berth/loss/cross_entropy.hpp>
#include <berth/loss/linear_cross_entropy.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include <nlohmann/json.hpp>

#include <iostream>
#include <random>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;
using benchmark::candidate;
using detail::access;
using detail::i64;
using detail::text;

namespace {

struct problem {
  std::string kind;  ///< what sets it apart, for the title
  std::string target;
  i64 hidden = 0;  ///< 0 where the logits are given
  i64 vocabulary = 0;
  i64 rows = 8192;
  bool trained = false, half_ignored = false, log_probs = false;
  float softcap = 0, smoothing = 0;
  std::size_t workspace_bytes = 0;
  dtype type = dtype::bf16;

  std::string title() const {
    return text(kind, ", ", rows, " x ", hidden != 0 ? text(hidden, " x ") : "", vocabulary);
  }
};

void to_json(nlohmann::json& out, const problem& p) {
  out = {{"title", p.title()},         {"kind", p.kind},
         {"target", p.target},         {"hidden", p.hidden},
         {"vocabulary", p.vocabulary}, {"rows", p.rows},
         {"trained", p.trained},       {"half_ignored", p.half_ignored},
         {"log_probs", p.log_probs},   {"softcap", p.softcap},
         {"smoothing", p.smoothing},   {"workspace_bytes", p.workspace_bytes},
         {"dtype", to_string(p.type)}};
}

std::vector<problem> cpu_problems() {
  std::vector<problem> all;
  for (const dtype type : {dtype::f32, dtype::bf16}) {
    const auto add = [&](const char* kind, const char* target, i64 hidden, bool trained) {
      all.push_back({text(kind, ", ", type), target, hidden, 49'152, 1024, trained});
      all.back().type = type;
    };
    add("cross_entropy", "2.5 x", 0, false);
    add("fused, trained", "1.1 x, ahead of torch.compile", 576, true);
    add("fused, frozen", "1.1 x, ahead of torch.compile", 576, false);
  }
  return all;
}

std::vector<problem> gpu_problems() {
  std::vector<problem> all;
  for (const i64 vocabulary : {32'000, 50'257, 128'256, 151'936, 262'144})
    all.push_back({"cross_entropy", "1.15 x, in no extra memory", 0, vocabulary});
  all.push_back({"fused, trained", "1.05 x, ahead of torch.compile", 4096, 128'256, 8192, true});
  all.push_back({"fused, trained", "1.05 x, ahead of torch.compile", 2304, 256'000, 8192, true});
  all.push_back({"fused, trained", "1.08 x, ahead of torch.compile", 896, 151'936, 8192, true});
  all.push_back({"fused, trained", "none; its vocabulary is odd", 768, 50'257, 8192, true});
  const auto frozen = [&](const char* kind, const char* target) -> problem& {
    return all.emplace_back(problem{kind, target, 4096, 128'256});
  };
  frozen("fused, frozen", "1.04 x");
  frozen("fused, frozen, within 128 MiB", "1.10 x").workspace_bytes = 128 << 20;
  frozen("fused, frozen, half ignored", "1.08 x").half_ignored = true;
  frozen("fused, frozen, softcap", "the fastest peer, in a quarter of its memory").softcap = 30;
  frozen("fused, frozen, smoothing", "the fastest peer, in a quarter of its memory").smoothing =
      0.1F;
  frozen("token_log_probs, frozen", "1.10 x").log_probs = true;
  return all;
}

struct settings {
  std::string device, only;
  int rounds = 9, shrink = 1;
  bool list = false, serve = false;

  bool wants(const problem& p) const { return p.title().find(only) != std::string::npos; }
};

/// With --serve: announces the case, then times the candidate whose number is on each line of the
/// input, until an empty one.
template <class D>
void measure(const settings& chosen, const problem& p, const std::vector<candidate>& candidates) {
  if (!chosen.serve) {
    return benchmark::print(text(p.title(), " on ", device_name<D>(), " (target: ", p.target, ")"),
                            benchmark::take_turns<D>(candidates, chosen.rounds));
  }
  nlohmann::json announcement = p;
  for (const candidate& entry : candidates) announcement["candidates"].push_back(entry.name);
  std::cout << announcement << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line) && !line.empty();) {
    const auto taken = benchmark::time_once<D>(candidates.at(std::stoul(line)));
    std::cout << taken.seconds << ' ' << taken.peak_bytes << '\n' << std::flush;
  }
}

/// `x` as an earlier layer's result. The gradient that reaches it is dropped, as a leaf would
/// widen it to float.
template <class T, class D>
tensor<T, D> from_a_layer(const tensor<T, D>& x) {
  return access::make<T, D>(detail::record("layer", access::of(x).value,
                                           {access::of(trainable(empty<T, D>({}))).origin},
                                           [](const detail::array&, detail::gradient_sink&) {}));
}

template <class D>
tensor<std::int64_t, D> labels_for(const problem& p) {
  std::mt19937 engine(1);
  std::vector<std::int64_t> labels;
  for (i64 row = 0; row < p.rows; ++row) {
    const i64 label = std::uniform_int_distribution<i64>(0, p.vocabulary - 1)(engine);
    labels.push_back(p.half_ignored && row % 2 == 1 ? -100 : label);
  }
  return from_vector<std::int64_t, D>(labels);
}

template <class T, class D>
void given_logits(const settings& chosen, const problem& p) {
  const auto source = random_normal<T, D>({p.rows, p.vocabulary}, 1, 0, 3);
  const auto labels = labels_for<D>(p);
  tensor<T, D> logits;
  const auto fresh = [&] {
    logits = {};
    logits = from_a_layer(empty<T, D>(source.shape()));
  };
  const auto copy = [&] {
    auto& place = detail::device_for<D>();
    place.copy(detail::stream_kind::compute, logits.mutable_data(), place, source.data(),
               access::of(source).value.bytes());
  };
  measure<D>(chosen, p,
             {{"floor: a copy", copy, fresh},
              {"berth", [&] { backward(cross_entropy(std::move(logits), labels)); },
               [&] { fresh(), copy(); }}});
}

template <class T, class D>
void fused(const settings& chosen, const problem& p) {
  const auto hidden = random_normal<T, D>({p.rows, p.hidden}, 1);
  const auto head = random_normal<T, D>({p.vocabulary, p.hidden}, 2, 0,
                                        3 / std::sqrt(static_cast<float>(p.hidden)));
  const auto weight = p.trained ? trainable(head) : head;
  const auto labels = labels_for<D>(p);
  const auto upstream = random_normal<float, D>({p.rows}, 3);
  const i64 counted = p.half_ignored ? (p.rows + 1) / 2 : p.rows;

  // The floor is the same GEMMs, unchunked, over the counted rows, into memory that is there.
  const auto x = sliced(access::of(hidden).value, 0, 0, counted);
  const auto w = access::of(head).value;
  const auto d_z = access::of(random_normal<T, D>({counted, p.vocabulary}, 4, 0, 1e-4F)).value;
  const auto z = allocate_like(d_z);
  const auto d_x = allocate_like(x);
  const auto d_w = p.trained ? allocate_like(w) : detail::array{};
  const auto products = [&] {
    multiply_into(z, x, transposed(w));
    multiply_into(d_x, d_z, w);
    if (p.trained) multiply_into(d_w, transposed(d_z), x);
  };
  const auto loss = [&](const char* name, loss_path path) {
    const loss_options<D> options{.label_smoothing = p.smoothing,
                                  .softcap = p.softcap,
                                  .counted_rows = counted,
                                  .workspace_bytes = p.workspace_bytes,
                                  .path = path};
    const auto run = [&, options] {
      if (p.log_probs)
        backward(token_log_probs(from_a_layer(hidden), weight, labels, options), upstream);
      else
        backward(linear_cross_entropy(from_a_layer(hidden), weight, labels, options));
    };
    return candidate{name, run, [&] { weight.zero_grad(); }};
  };
  std::vector<candidate> candidates{{"floor: the GEMMs", products},
                                    loss("berth", loss_path::automatic)};
  if (Gpu<D> && p.softcap == 0 && p.smoothing == 0)
    candidates.push_back(loss("berth, row pass", loss_path::row_pass));
  measure<D>(chosen, p, candidates);
}

void run(const settings& chosen, const std::string& device) {
  with_devices<1>(device, [&]<Device D>(D /*tag*/) {
    for (problem p : Gpu<D> ? gpu_problems() : cpu_problems()) {
      if (!chosen.wants(p)) continue;
      for (i64* size : {&p.rows, &p.hidden, &p.vocabulary})
        *size = detail::divide_up(*size, chosen.shrink);
      if (p.type == dtype::f32)
        (p.hidden == 0 ? given_logits<float, D> : fused<float, D>)(chosen, p);
      else
        (p.hidden == 0 ? given_logits<bf16, D> : fused<bf16, D>)(chosen, p);
    }
  });
}

void list(const settings& chosen) {
  const bool on_gpu =
      !chosen.device.empty() && parse_devices(chosen.device)[0].kind == device_kind::gpu;
  for (const problem& p : on_gpu ? gpu_problems() : cpu_problems())
    if (chosen.wants(p)) std::cout << nlohmann::json(p) << '\n';
}

settings parse(int argc, char** argv) {
  settings chosen;
  const bool valid = benchmark::read_flags(argc, argv,
                                           {{"--list", &chosen.list},
                                            {"--serve", &chosen.serve},
                                            {"--device", &chosen.device},
                                            {"--only", &chosen.only},
                                            {"--rounds", &chosen.rounds},
                                            {"--shrink", &chosen.shrink}});
  detail::require(valid && chosen.rounds > 0 && chosen.shrink > 0,
                  "usage: losses [--device cpu:0|cuda:0] [--only WORDS] [--rounds N] [--shrink N]");
  const auto asked_for = [&](const problem& p) { return chosen.wants(p); };
  detail::require(std::ranges::any_of(cpu_problems(), asked_for) ||
                      std::ranges::any_of(gpu_problems(), asked_for),
                  "no case has '", chosen.only, "' in its title");
  return chosen;
}

}  // namespace

int main(int argc, char** argv) try {
  const settings chosen = parse(argc, argv);
  if (chosen.list) {
    list(chosen);
    return 0;
  }
  run(chosen, chosen.device.empty() ? "cpu:0" : chosen.device);
  if (!chosen.device.empty()) return 0;
  if (gpu_count() > 0) {
    run(chosen, "cuda:0");
  } else if (!chosen.serve) {
    for (const problem& p : gpu_problems())
      std::printf("%s: not run, as there is no GPU\n", p.title().c_str());
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "losses: %s\n", error.what());
  return 1;
}
