#include "split.hpp"

#include <berth/models/llama_plan.hpp>
#include <berth/parallel/communicator.hpp>
#include <berth/tensor/host.hpp>

#include <bit>
#include <charconv>
#include <sstream>

namespace finetune {
namespace {

using namespace berth;

constexpr std::size_t most_devices = 8;

/// The pieces between commas, in lower case and without spaces around them.
std::vector<std::string> pieces_of(const std::string& list) {
  std::vector<std::string> pieces;
  std::istringstream stream(list + ",");
  for (std::string piece; std::getline(stream >> std::ws, piece, ',');) {
    piece.erase(piece.find_last_not_of(' ') + 1);
    for (char& letter : piece)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    pieces.push_back(piece);
  }
  return pieces;
}

std::vector<std::size_t> parse_limits(const std::string& list, std::size_t devices) {
  if (list.empty()) return {};
  const std::map<std::string, double> units{{"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                            {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                                            {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  std::vector<std::size_t> limits;
  for (const std::string& piece : pieces_of(list)) {
    std::istringstream stream(piece);
    double amount = 0;
    std::string unit;
    std::getline(stream >> amount >> std::ws, unit);
    const double bytes = units.contains(unit) ? amount * units.at(unit) : 0;
    if (bytes < 1) {
      throw usage_error("--max-memory: '" + list +
                        "' is not a positive size with its unit, such as 10GiB or 500MB, or one "
                        "for each device, such as 10GiB,14GiB");
    }
    limits.push_back(static_cast<std::size_t>(std::min(bytes, 0x1p62)));
  }
  if (limits.size() == 1 || limits.size() == devices) return limits;
  throw usage_error("--max-memory: '" + list + "' has " + std::to_string(limits.size()) +
                    " sizes, but --devices has " + std::to_string(devices) +
                    "; give one size, or one for each device");
}

split_choice parse_split(const std::string& list, std::size_t devices, std::int64_t blocks) {
  if (list == "auto") return split_policy::fastest;
  if (list == "balanced") return split_policy::balanced;
  if (list == "sequential") return split_policy::sequential;
  std::vector<std::int64_t> counts;
  for (const std::string& piece : pieces_of(list)) {
    std::uint32_t count = 0;
    const auto [end, problem] = std::from_chars(piece.data(), piece.data() + piece.size(), count);
    if (problem != std::errc{} || *end != '\0') {
      throw usage_error("--split: '" + list +
                        "' is not auto, balanced, sequential, or the blocks on each device, such "
                        "as 14,18");
    }
    counts.push_back(count);
  }
  if (counts.size() == devices &&
      std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) == blocks)
    return counts;
  throw usage_error("--split: '" + list + "' needs a count for each device (" +
                    std::to_string(devices) + "), adding up to the model's blocks (" +
                    std::to_string(blocks) + ")");
}

/// What a plan depends on, so that other settings can be tried.
struct scenario {
  llama_weights weights;
  llama_options model;
  dtype type;
  device_kind kind;
  std::vector<plan_device> devices;
  split_choice choice;
  std::size_t micro_batches;
  std::size_t max_length = std::numeric_limits<std::size_t>::max();
};

/// The largest micro-batch that any rank meets in the rest of the run, evaluations included.
llama_workload workload_of(job& work, const scenario& trial) {
  llama_workload most{trial.type, trial.kind, trial.micro_batches, 1};
  const auto batch = static_cast<std::size_t>(work.asked.batch);
  const std::size_t parts = trial.micro_batches * static_cast<std::size_t>(work.launch.size);
  const auto meet = [&](std::vector<token_row> rows) {
    for (token_row& row : rows) {
      const std::size_t kept = std::min(row.ids.size(), trial.max_length);
      row = {row.ids.first(kept), row.labels.first(kept)};
      most.longest = std::max(most.longest, std::ssize(row.ids));
    }
    for (const auto& group : deal_rows(rows, parts)) {
      std::int64_t tokens = 0;
      std::int64_t counted = 0;
      for (const std::size_t row : group) {
        tokens += std::ssize(rows[row].ids);
        counted += rows[row].counted();
      }
      most.tokens = std::max(most.tokens, tokens);
      most.counted = std::max(most.counted, counted);
    }
  };
  const std::int64_t total = work.schedule.total_steps;
  if (total - work.first_step <= (1 << 18) / work.asked.batch) {
    for (std::int64_t done = work.first_step; done < total; ++done)
      meet(work.rows_after(done).rows);
  } else {
    // Too many steps to go through. Each row goes to the lightest part, so no part exceeds the
    // mean by more than a row, and no step exceeds that of the longest rows.
    std::vector<std::size_t> lengths(work.data.size());
    for (std::size_t i = 0; i < lengths.size(); ++i)
      lengths[i] = std::min(work.data[i].ids.size(), trial.max_length);
    std::ranges::sort(lengths, std::greater<>());
    lengths.resize(std::min(batch, lengths.size()));
    const std::size_t sum = std::accumulate(lengths.begin(), lengths.end(), std::size_t{0});
    most.longest = static_cast<std::int64_t>(lengths[0]);
    most.tokens = most.counted = static_cast<std::int64_t>(
        lengths.size() <= parts ? lengths[0] : (sum - lengths[0]) / parts + lengths[0]);
  }
  for (std::size_t next = 0; work.evaluation && next < work.evaluation->size();) {
    std::vector<token_row> rows;
    while (next < work.evaluation->size() && rows.size() < batch)
      rows.push_back((*work.evaluation)[next++]);
    meet(rows);
  }
  return most;
}

split_plan plan_for(job& work, const scenario& trial) {
  return plan_split(llama_costs(trial.weights, trial.model, workload_of(work, trial)),
                    trial.devices, trial.choice);
}

struct remedy {
  std::string words;
  std::function<void(scenario&)> apply;
};

/// The settings that are left to change, each as its steps from mild to strong.
std::vector<std::vector<remedy>> remedies_for(job& work, const scenario& now) {
  std::vector<std::vector<remedy>> all;
  const auto offer = [&](bool possible, const char* words, std::function<void(scenario&)> apply) {
    if (possible) all.push_back({{words, std::move(apply)}});
  };
  offer(!std::holds_alternative<split_policy>(now.choice), "--split auto",
        [](scenario& s) { s.choice = split_policy::fastest; });
  const auto rows = static_cast<std::size_t>(
      (std::min(work.asked.batch, static_cast<std::int64_t>(work.data.size())) - 1) /
          work.launch.size +
      1);
  all.emplace_back();
  for (std::size_t parts = now.micro_batches; parts < rows;) {
    parts = std::min(rows, 2 * parts);
    all.back().push_back({"--micro-batches " + std::to_string(parts),
                          [parts](scenario& s) { s.micro_batches = parts; }});
  }
  offer(!now.model.recompute, "--recompute", [](scenario& s) { s.model.recompute = true; });
  if (!work.resumed) {  // these would make it another run
    offer(now.type == dtype::f32, "--dtype bf16", [](scenario& s) { s.type = dtype::bf16; });
    const auto adapt = [](scenario& s) {
      if (std::exchange(s.model.full, false)) s.model.lora.emplace();
    };
    offer(now.model.full, work.asked.full ? "an adapter instead of --full" : "--lora-rank 16",
          adapt);
    const auto quantize = [adapt, seed = work.asked.seed](scenario& s) {
      adapt(s);
      s.weights = s.weights.source()
                      ? llama_weights(checkpoint(s.weights.source()->folder(),
                                                 {.quantize = quant_format::nf4}))
                      : llama_weights(s.weights.config_json(), seed, quant_format::nf4);
    };
    offer(work.asked.quantize != "nf4",
          work.asked.full ? "--quantize nf4 (without --full)" : "--quantize nf4", quantize);
    all.emplace_back();
    const auto longest = static_cast<std::size_t>(workload_of(work, now).longest);
    for (std::size_t length = std::bit_ceil(longest) / 2; length >= 32; length /= 2) {
      all.back().push_back({"--max-length " + std::to_string(length),
                            [length](scenario& s) { s.max_length = length; }});
    }
  }
  // More CPU devices would share the same memory.
  all.emplace_back();
  for (std::size_t count = now.devices.size() + 1;
       now.kind == device_kind::gpu && count <= most_devices; ++count) {
    const std::size_t parts = std::min(rows, 4 * count);
    all.back().push_back(
        {std::to_string(count) + " such cards and --micro-batches " + std::to_string(parts),
         [count, parts](scenario& s) {
           s.devices.resize(count, s.devices.back());
           s.choice = split_policy::fastest;
           s.micro_batches = parts;
         }});
  }
  return all;
}

/// Each remedy is planned before it is named. If none is enough alone, the first few together.
std::string advice(job& work, const scenario& now, const std::vector<plan_device>& unlimited) {
  const auto shortfall = [&](const scenario& s) {
    return plan_for(work, s).tightest().shortfall();
  };
  std::string alone;
  std::string together;
  scenario combined = now;
  std::size_t missing = shortfall(now);
  for (const auto& steps : remedies_for(work, now)) {
    for (const remedy& step : steps) {
      scenario trial = now;
      step.apply(trial);
      if (shortfall(trial) > 0) continue;
      alone += (alone.empty() ? "" : ", or ") + step.words;
      break;
    }
    const std::string before = together;
    const scenario start = combined;
    for (const remedy& step : steps) {
      scenario trial = start;
      step.apply(trial);
      const std::size_t left = missing > 0 ? shortfall(trial) : 0;
      if (left >= missing) continue;
      together = before + (before.empty() ? "" : " and ") + step.words;
      combined = trial;
      missing = left;
    }
  }
  if (alone.empty() && missing == 0) alone = together;
  scenario roomy = now;
  roomy.devices = unlimited;
  if (shortfall(roomy) == 0)
    alone += (alone.empty() ? "" : ", or ") + std::string("a higher --max-memory");
  return alone.empty() ? "no setting saves enough, so it needs devices with more memory"
                       : "it would fit with " + alone;
}

/// Gradients are reduced device by device, so all ranks plan with the least that any of them has.
template <class First>
std::vector<plan_device> agreed(std::vector<plan_device> devices) {
  const communicator<First> ranks;
  if (ranks.size() == 1) return devices;
  std::vector<std::int64_t> limits(most_devices, -1);
  for (std::size_t d = 0; d < devices.size(); ++d)
    limits[d] = static_cast<std::int64_t>(devices[d].limit);
  limits.insert(limits.end(), {std::ssize(devices), -std::ssize(devices)});
  limits =
      to_vector(ranks.all_reduce(from_vector<std::int64_t, First>(limits), collective_op::min));
  if (limits[most_devices] != -limits[most_devices + 1]) {
    throw usage_error("the ranks have from " + std::to_string(limits[most_devices]) + " to " +
                      std::to_string(-limits[most_devices + 1]) +
                      " devices; give each the same number with --devices");
  }
  for (std::size_t d = 0; d < devices.size(); ++d)
    devices[d].limit = static_cast<std::size_t>(limits[d]);
  return devices;
}

}  // namespace

template <class First>
void choose_split(job& work, dtype type, device_lister list,
                  const std::vector<void (*)(std::size_t)>& set_limits) {
  const auto limits = parse_limits(work.asked.max_memory, set_limits.size());
  const auto choice =
      parse_split(work.asked.split, set_limits.size(), work.weights.config().blocks);
  const auto unlimited = agreed<First>(list({}));
  const scenario now{
      work.weights, work.model,        type, First::kind, agreed<First>(list(limits)),
      choice,       work.micro_batches};
  const split_plan plan = plan_for(work, now);
  work.out() << "the plan, in " << to_string(type) << ":\n" << to_string(plan) << std::flush;
  try {
    work.model.blocks = plan.blocks();
  } catch (const out_of_memory& error) {
    throw out_of_memory(error.what() + ("; " + advice(work, now, unlimited)));
  }
  for (std::size_t d = 0; d < set_limits.size() && !limits.empty(); ++d)
    set_limits[d](now.devices[d].limit);
}

template void choose_split<cpu<0>>(job&, dtype, device_lister,
                                   const std::vector<void (*)(std::size_t)>&);
template void choose_split<gpu<0>>(job&, dtype, device_lister,
                                   const std::vector<void (*)(std::size_t)>&);

}  // namespace finetune
