// Counts the launches, bytes, FLOPs and memory of training steps and of decoding at real shapes,
// and calculates their time. The library's own host code runs, on a device that computes nothing.
#include <berth/models/generate.hpp>

#include <iostream>

#include "../flags.hpp"
#include "../published.hpp"
#include "../training_step.hpp"
#include "counting_attention.hpp"
#include "delta_rule.hpp"
#include "divergence.hpp"
#include "kernel_costs.hpp"
#include "split_head.hpp"
#include "split_step.hpp"

namespace {

using namespace berth;
using namespace ledger;
using nlohmann::json;

struct counted_case {
  benchmark::step_case step;
  int capability = 90;   ///< of the GPU, which decides the paths of attention and of the loss
  bool decodes = false;  ///< it is one more token after each sequence, instead of a training step
  bool rollout = false;  ///< it decodes with adapters and top-p, as GRPO samples
};

json qwen3_30b() {
  json config = qwen3_235b();
  config.update({{"hidden_size", 2048},
                 {"intermediate_size", 6144},
                 {"num_hidden_layers", 48},
                 {"num_attention_heads", 32},
                 {"moe_intermediate_size", 768}});
  return config;
}

std::vector<counted_case> cases() {
  std::vector<counted_case> all;
  for (const benchmark::step_case& step : benchmark::gpu_cases()) all.push_back({step});
  all.push_back({{.name = "8b-dropout",
                  .title = "Llama-3.1-8B, bf16, adapters' dropout 0.05",
                  .config = benchmark::llama_8b(),
                  .dropout = 0.05}});
  // 8,192 tokens in sequences as uneven as chat data has them.
  const std::vector<std::int64_t> lengths{
      224, 98,  136, 142, 122, 98,  54,  46,  62, 152, 206, 213, 181, 51,  47,  171,
      62,  95,  167, 198, 138, 163, 206, 145, 42, 81,  109, 161, 129, 172, 135, 151,
      42,  218, 108, 59,  85,  39,  217, 190, 32, 222, 218, 134, 119, 104, 215, 213,
      209, 99,  110, 38,  114, 117, 52,  82,  95, 181, 128, 109, 129, 186, 171};
  for (const auto& [path, capability] : {std::pair{"ragged", 90}, {"dense", 80}, {"blocked", 75}}) {
    all.push_back(
        {{.name = detail::text("8b-short-", path),
          .title = detail::text("Llama-3.1-8B, bf16, 63 short sequences, sm_", capability),
          .config = benchmark::llama_8b(),
          .lengths = lengths},
         capability});
  }
  all.push_back({.step = {.name = "8b-decode",
                          .title = "Llama-3.1-8B, bf16, a token after 16 sequences of 2,000",
                          .config = benchmark::llama_8b(),
                          .lengths = std::vector<std::int64_t>(16, 2000)},
                 .decodes = true});
  all.push_back({.step = {.name = "8b-decode-long",
                          .title = "Llama-3.1-8B, bf16, a token after one sequence of 32,000",
                          .config = benchmark::llama_8b(),
                          .lengths = {32000}},
                 .decodes = true});
  all.push_back({.step = {.name = "8b-nf4-decode",
                          .title = "Llama-3.1-8B, NF4, a token after one sequence of 2,000",
                          .config = benchmark::llama_8b(),
                          .quantize = quant_format::nf4,
                          .lengths = {2000}},
                 .decodes = true});
  all.push_back({.step = {.name = "8b-nf4-rollout",
                          .title = "Llama-3.1-8B, NF4, adapters, top-p, 16 sequences of 2,000",
                          .config = benchmark::llama_8b(),
                          .quantize = quant_format::nf4,
                          .lengths = std::vector<std::int64_t>(16, 2000)},
                 .decodes = true,
                 .rollout = true});
  all.push_back({.step = {.name = "qwen3.5-9b-decode",
                          .title = "Qwen3.5-9B, bf16, a token after 16 sequences of 2,000",
                          .config = benchmark::qwen3_5_9b(),
                          .lengths = std::vector<std::int64_t>(16, 2000)},
                 .decodes = true});
  all.push_back({.step = {.name = "30b-nf4-decode",
                          .title = "Qwen3-30B-A3B, NF4, a token after one sequence of 2,000",
                          .config = qwen3_30b(),
                          .quantize = quant_format::nf4,
                          .lengths = {2000}},
                 .decodes = true});
  return all;
}

timed_gpu& first_gpu() { return static_cast<timed_gpu&>(detail::device_for<gpu<0>>()); }

std::vector<timed_gpu*> gpus() {
  std::vector<timed_gpu*> all(8);
  for (std::size_t i = 0; i < all.size(); ++i)
    all[i] = &static_cast<timed_gpu&>(detail::gpu_numbered(static_cast<int>(i)));
  return all;
}

detail::backend counting_backend() {
  using namespace detail;
  backend record{.tuning = gpu_tuning,
                 .count = [](std::string&) { return 8; },
                 .open = [](const device_request& request) -> std::unique_ptr<device> {
                   return std::make_unique<timed_gpu>(request);
                 },
                 .launch = run_listed,
                 .takes_epilogue =
                     [](device&, const exp_gemm_query&) { return first_gpu().capability() == 90; },
                 .open_attention = [](device& own) -> std::unique_ptr<attention_library> {
                   return std::make_unique<counting_attention>(static_cast<timed_gpu&>(own));
                 }};
  costs::count_kernels(record);
  return record;
}

/// Puts the counting device where CUDA, cuDNN and NVTX would be.
void install_device() {
  detail::backend_of(device_kind::gpu) = counting_backend();
  detail::profiler.push = [](const char* name) {
    for (timed_gpu* each : gpus()) each->open_range(name);
  };
  detail::profiler.pop = [] {
    for (timed_gpu* each : gpus()) each->close_range();
  };
  detail::profiler.enabled = true;
}

/// Leaves the token after the first in the GPU's account.
void decode(const counted_case& chosen) {
  decoder_options options;
  sampling_options sampling;
  if (chosen.rollout) {
    options.lora = lora_options{};
    sampling = {.temperature = 1, .top_p = 0.9F};
  }
  const decoder<any_family, bf16, gpu<0>> model({chosen.step.config, 1, chosen.step.quantize},
                                                options);
  prompt_list prompts;
  for (const std::int64_t length : chosen.step.lengths) prompts.emplace_back(length);
  first_gpu().start(chosen.capability);
  generate(model, prompts, {.new_tokens = 2, .sampling = sampling});
}

/// Leaves the second step in the GPU's account: the first also has attention's self-check.
void take_steps(const counted_case& chosen) {
  benchmark::training_step<bf16, gpu<0>> step(chosen.step);
  for (int i = 0; i < 2; ++i) {
    first_gpu().start(chosen.capability);
    step();
  }
}

json as_json(const total& sum) {
  return {{"launches", sum.launches},       {"gb", sum.bytes / 1e9},
          {"tflop", sum.flops / 1e12},      {"instruction_ms", 1e3 * sum.instruction_seconds},
          {"underfilled", sum.underfilled}, {"ms", 1e3 * sum.seconds}};
}

/// A case's account, and any figures of its own.
struct counted_result {
  account counted;
  double peak_bytes = 0;
  json more = json::object();
};

struct named_case {
  std::string name, title;
  std::function<counted_result()> count;
};

std::vector<named_case> all_cases() {
  std::vector<named_case> all;
  for (const counted_case& each : cases()) {
    all.push_back({each.step.name, each.step.title, [each] {
                     reset_peak_memory<gpu<0>>();
                     (each.decodes ? decode : take_steps)(each);
                     return counted_result{first_gpu().counted(),
                                           static_cast<double>(memory_usage<gpu<0>>().peak)};
                   }});
  }
  const auto add_head = [&](const std::string& name, const char* where, head_count (*count)(int),
                            int capability) {
    all.push_back(
        {name, detail::text("the loss at 4,096 x 256,000, sm_", capability, ", ", where), [=] {
           const head_count found = count(capability);
           return counted_result{found.busiest,
                                 found.peak_bytes,
                                 {{"summary_mb", found.summary_bytes / 1e6},
                                  {"hidden_mb", found.hidden_bytes / 1e6},
                                  {"host_waits", found.host_waits}}};
         }});
  };
  for (const auto& [name, capability] :
       {std::pair<std::string, int>{"head", 90}, {"head-sm80", 80}}) {
    add_head(name, "one GPU", count_split_head<gpu<0>>, capability);
    add_head(name + "-split", "the busiest of 8 GPUs",
             count_split_head<gpu<0>, gpu<1>, gpu<2>, gpu<3>, gpu<4>, gpu<5>, gpu<6>, gpu<7>>,
             capability);
  }
  all.push_back({"8b-divergence", "the divergence from Llama-3.1-70B's head to Llama-3.1-8B's", [] {
                   count_divergence(first_gpu());
                   return counted_result{first_gpu().counted(),
                                         static_cast<double>(memory_usage<gpu<0>>().peak),
                                         {{"host_waits", first_gpu().host_waits}}};
                 }});
  const auto add_split = [&](const char* name, const char* title,
                             split_count (*count)(const split_case&), const split_case& chosen) {
    all.push_back({name, title, [=] {
                     const split_count found = count(chosen);
                     return counted_result{found.busiest, found.peak_bytes, found.more};
                   }});
  };
  const auto on_eight =
      count_split_step<bf16, gpu<0>, gpu<1>, gpu<2>, gpu<3>, gpu<4>, gpu<5>, gpu<6>, gpu<7>>;
  add_split("235b-nf4",
            "Qwen3-235B-A22B, nf4, adapters on attention and experts, the busiest of 8 GPUs",
            on_eight, {qwen3_235b()});
  add_split("235b-fp8", "Qwen3-235B-A22B, fp8, adapters on attention, the busiest of 8 GPUs",
            on_eight, {qwen3_235b(), quant_format::fp8, benchmark::attention_targets()});
  split_case gemma{.config = benchmark::gemma4_31b(), .format = std::nullopt, .micro_batches = 8};
  add_split("gemma4-31b", "Gemma 4 31B, bf16, the busier of 2 GPUs",
            count_split_step<bf16, gpu<0>, gpu<1>>, gemma);
  gemma.length *= std::exchange(gemma.rows, 1);
  add_split("gemma4-31b-long", "the same with one sequence in each micro-batch",
            count_split_step<bf16, gpu<0>, gpu<1>>, gemma);
  add_split("gpt-oss-20b", "gpt-oss-20b, MXFP4, adapters on attention, sm_80, one GPU of 16 GB",
            count_split_step<bf16, gpu<0>>,
            {.config = benchmark::gpt_oss_20b(),
             .format = quant_format::mxfp4,
             .targets = benchmark::attention_targets(),
             .capability = 80,
             .gpu_bytes = 16'000'000'000,
             .micro_batches = 4,
             .rows = 1});
  split_case linked{.config = benchmark::llama_8b(),
                    .micro_batches = 128,
                    .rows = 1,
                    .recompute = false,
                    .link_bytes_per_second = 200e9};
  add_split("8b-whole-head", "Llama-3.1-8B, nf4, the busiest of 8 GPUs with links of 200 GB/s",
            on_eight, linked);
  linked.split_head = true;
  add_split("8b-split-head", "the same with a split head", on_eight, linked);
  add_split("qwen3.5-9b", "Qwen3.5-9B, bf16, one GPU", count_split_step<bf16, gpu<0>>,
            {.config = benchmark::qwen3_5_9b(),
             .format = std::nullopt,
             .targets = benchmark::qwen3_5_targets(),
             .micro_batches = 1});
  constexpr std::size_t of_24_gb = std::size_t{22} << 30;
  split_case large{.config = benchmark::llama_70b(), .micro_batches = 4, .rows = 1};
  add_split("70b-resident", "Llama-3.1-70B, nf4, 4 micro-batches of 2,048 tokens, one GPU of 80 GB",
            count_split_step<bf16, gpu<0>>, large);
  large.gpu_bytes = of_24_gb;
  split_case shared = large;
  shared.ranks = 4;
  add_split("70b-sharded", "the same on each of four ranks of 24 GB, weights sharded",
            count_split_step<bf16, gpu<0>>, shared);
  large.offload = {.weights = true, .activations = true};
  add_split("70b-offload", "one such rank alone, weights and activations offloaded",
            count_split_step<bf16, gpu<0>>, large);
  add_split("8b-160k",
            "Llama-3.1-8B, nf4, 160,000 tokens, sm_89, weights and activations offloaded",
            count_split_step<bf16, gpu<0>>,
            {.config = benchmark::llama_8b(),
             .capability = 89,
             .gpu_bytes = of_24_gb,
             .micro_batches = 1,
             .rows = 1,
             .length = 160'000,
             .offload = large.offload});
  all.push_back({"delta", "the gated delta rule, 8,192 tokens, 16 key and 32 value heads", [] {
                   reset_peak_memory<gpu<0>>();
                   const double forward = count_delta_rule(first_gpu());
                   return counted_result{
                       first_gpu().counted(),
                       static_cast<double>(memory_usage<gpu<0>>().peak),
                       {{"forward_ms", 1e3 * forward}, {"host_waits", first_gpu().host_waits}}};
                 }});
  split_case on_t4s{.config = qwen2_5_vl_3b(),
                    .capability = 75,
                    .gpu_bytes = 15'000'000'000,
                    .micro_batches = 8,
                    .rows = 2,
                    .image_side = 32};
  add_split("vl-3b", "Qwen2.5-VL-3B, nf4, f16, sm_75, the tower frozen, the busier of 2 GPUs",
            count_split_step<f16, gpu<0>, gpu<1>>, on_t4s);
  on_t4s.targets.emplace_back("qkv");
  add_split("vl-3b-tower", "the same with adapters in the tower too",
            count_split_step<f16, gpu<0>, gpu<1>>, on_t4s);
  return all;
}

void print_json(const named_case& chosen, const counted_result& found) {
  const account& counted = found.counted;
  json line = as_json(counted.all);
  line["case"] = chosen.name;
  line["peak_gib"] = found.peak_bytes / (1 << 30);
  line.update(found.more);
  for (std::size_t i = 0; i < kind_names.size(); ++i)
    line["kinds"][kind_names[i]] = as_json(counted.by_kind[i]);
  std::cout << line << '\n';
}

void print_table(const named_case& chosen, const counted_result& found, bool by_launch) {
  const account& counted = found.counted;
  const auto row = [](const std::string& name, const total& sum) {
    std::printf("  %-28s %8lld %11lld %9.2f %9.1f %14.2f %14.2f\n", name.c_str(),
                static_cast<long long>(sum.launches), static_cast<long long>(sum.underfilled),
                sum.bytes / 1e9, sum.flops / 1e12, 1e3 * sum.instruction_seconds,
                1e3 * sum.seconds);
  };
  std::printf("%s: %s; peak %.2f GiB\n  %-28s %8s %11s %9s %9s %14s %14s\n", chosen.name.c_str(),
              chosen.title.c_str(), found.peak_bytes / (1 << 30), "", "launches", "underfilled",
              "GB", "TFLOP", "instruction ms", "calculated ms");
  for (std::size_t i = 0; i < kind_names.size(); ++i) {
    row(kind_names[i], counted.by_kind[i]);
    if (!by_launch) continue;
    for (const auto& [name, sum] : counted.by_launch[i]) row("  " + name, sum);
  }
  row("the step", counted.all);
  if (!found.more.empty()) std::printf("  %s\n", found.more.dump().c_str());
}

}  // namespace

int main(int argc, char** argv) try {
  bool json_lines = false;
  bool by_launch = false;
  bool main_loops = false;
  std::string only;
  detail::require(benchmark::read_flags(argc, argv,
                                        {{"--json", &json_lines},
                                         {"--kernels", &by_launch},
                                         {"--loops", &main_loops},
                                         {"--only", &only}}),
                  "usage: ledger [--json] [--kernels] [--only CASE], or ledger --loops");
  if (main_loops) {
    json figures;
    for (const loops::main_loop& loop : loops::all) figures[loop.name] = loop.instructions;
    std::cout << figures << '\n';
    return 0;
  }
  install_device();
  std::string others;
  bool any = false;
  for (const named_case& each : all_cases()) {
    others += " " + each.name;
    if (!only.empty() && each.name != only) continue;
    any = true;
    json_lines ? print_json(each, each.count()) : print_table(each, each.count(), by_launch);
  }
  detail::require(any, "there is no case '", only, "'; the cases are", others);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "ledger: %s\n", error.what());
  return 1;
}
