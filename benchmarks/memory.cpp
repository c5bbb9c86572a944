// A process's peak resident memory against the plan, when it trains on CPU devices and no two steps
// have the same size. Each case runs in a process of its own.
//   memory [--case NAME] [--steps N]
#include <berth/models/costs.hpp>

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>

#include "flags.hpp"
#include "training_step.hpp"

using namespace berth;

namespace {

using home = cpu<0>;
using micro_batch = std::vector<token_row>;

constexpr int vocabulary = 8192;
constexpr std::size_t rows_a_step = 8;
constexpr std::size_t longest_row = 512;

struct memory_case {
  const char* name;
  void (*run)(const memory_case&, int steps);
  decoder_options options;
  std::size_t micro_batches;
};

/// Rows of 16 to 512 tokens, most of them short, as a chat data set has.
std::vector<micro_batch> rows_of_step(int step, std::size_t parts) {
  static const auto ids = [] {
    std::vector<std::int32_t> all(longest_row);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }();
  std::vector<token_row> rows;
  for (std::size_t row = 0; row < rows_a_step; ++row) {
    const float u = detail::uniform_from(detail::random_bits(static_cast<unsigned>(step), row));
    const auto tokens =
        std::span(ids).first(16 + static_cast<std::size_t>(u * u * (longest_row - 16)));
    rows.push_back({tokens, tokens});
  }
  std::vector<micro_batch> batches;
  for (const auto& group : deal_rows(rows, parts)) {
    batches.emplace_back();
    for (const std::size_t row : group) batches.back().push_back(rows[row]);
  }
  return batches;
}

decoder_workload workload_of(dtype type, std::size_t parts, int steps) {
  decoder_workload most{.type = type, .micro_batches = parts};
  for (int step = 0; step < steps; ++step) {
    for (const micro_batch& rows : rows_of_step(step, parts)) {
      std::int64_t tokens = 0;
      for (const token_row& row : rows) {
        tokens += std::ssize(row.ids);
        most.longest = std::max(most.longest, std::ssize(row.ids));
      }
      most.counted = most.tokens = std::max(most.tokens, tokens);
    }
  }
  return most;
}

template <class T, class... Devices>
void train(const memory_case& chosen, int steps) {
  const decoder_weights<llama_family> weights(
      benchmark::llama_shape(vocabulary, 256, 768, 8, 4, 2, false), 1);
  decoder_options options = chosen.options;
  const split_plan plan = plan_split(
      decoder_costs(weights, options, workload_of(dtype_of<T>, chosen.micro_batches, steps)),
      std::vector<plan_device>(sizeof...(Devices)));
  options.blocks = plan.blocks();
  const decoder<llama_family, T, Devices...> model(weights, options);
  const auto passes = model.make_pipeline();
  adamw optimizer(model.parameters());

  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < steps; ++step) {
    std::vector<token_batch<home>> batches;
    for (const micro_batch& rows : rows_of_step(step, chosen.micro_batches))
      batches.push_back(pack_rows<home>(rows));
    passes.train(batches);
    clip_grad_norm<home>(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    (synchronize<Devices>(), ...);
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;

  const auto mib = [](std::size_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  double planned = 0;
  for (const planned_device& device : plan.devices) planned += mib(device.cost.bytes());
  rusage used{};
  getrusage(RUSAGE_SELF, &used);
  std::printf("%-16s %8.0f %8.0f %8.0f %8.0f %10.0f %10ld\n", chosen.name, planned,
              mib((memory_usage<Devices>().peak + ...)),
              mib(static_cast<std::size_t>(used.ru_maxrss) << 10), 1.15 * planned + 64,
              1000 * time.count() / steps, used.ru_minflt / steps);
}

}  // namespace

int main(int argc, char** argv) try {
  std::string only;
  int steps = 40;
  if (!benchmark::read_flags(argc, argv, {{"--case", &only}, {"--steps", &steps}}) || steps == 0) {
    std::fputs("usage: memory [--case NAME] [--steps N]\n", stderr);
    return 2;
  }
  const std::vector<memory_case> cases{
      {"lora", train<float, home>, {.lora = lora_options{}}, 1},
      {"full", train<float, home>, {.full = true}, 2},
      {"lora-split", train<float, home, cpu<1>>, {.lora = lora_options{}}, 4},
      {"recomputed-split", train<float, home, cpu<1>>, {.full = true, .recompute = true}, 8}};
  std::printf("%-16s %8s %8s %8s %8s %10s %10s\n", "MiB", "plan", "tensors", "resident", "target",
              "ms/step", "faults/step");
  int ran = 0;
  for (const memory_case& chosen : cases) {
    if (!only.empty() && only != chosen.name) continue;
    std::fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
      chosen.run(chosen, steps);
      return 0;
    }
    int status = -1;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0) return 1;
    ++ran;
  }
  if (ran == 0) throw usage_error("there is no case " + only);
} catch (const std::exception& error) {
  std::fprintf(stderr, "memory: %s\n", error.what());
  return 1;
}
