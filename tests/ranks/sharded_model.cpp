// The worker's checks of a decoder whose weights are sharded over the ranks.
#include <berth/io/detail/shared_reading.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/decoder.hpp>
#include <berth/models/families.hpp>
#include <berth/models/save.hpp>
#include <berth/optim/clip.hpp>
#include <berth/tensor/host.hpp>
#include <berth/train/step.hpp>

#include <nlohmann/json.hpp>

#include <ranks/worker.hpp>

using namespace berth;

namespace {

constexpr std::size_t blocks = 8;

decoder_weights<any_family> random_model(std::optional<quant_format> format) {
  const nlohmann::json config{{"model_type", "llama"},       {"vocab_size", 32},
                              {"hidden_size", 128},          {"intermediate_size", 192},
                              {"num_hidden_layers", blocks}, {"num_attention_heads", 4}};
  return {config, 1, format};
}

/// Without a model, it is 0.
template <class D>
double in_use() {
  return static_cast<double>(memory_usage<D>().in_use);
}

/// Rank r has r micro-batches, so the first has none.
template <class D>
std::vector<token_batch<D>> micro_batches() {
  const std::vector<std::int32_t> ids{1, 5, 9};
  const std::vector<token_row> rows{{ids, ids}};
  return std::vector(static_cast<std::size_t>(read_launcher().rank), pack_rows<D>(rows));
}

template <class D>
void weights_stay_within_their_share(std::optional<quant_format> format) {
  const auto weights = random_model(format);
  const double whole = [&] {
    const decoder<any_family, float, D> resident(weights);
    return in_use<D>();
  }();
  const double share = 1.1 * whole / read_launcher().size;
  const decoder<any_family, float, D> model(weights, {.shard_weights = true});
  EXPECT(in_use<D>() <= share);
  const auto batches = micro_batches<D>();
  const auto passes = model.make_pipeline();
  reset_peak_memory<D>();
  passes.forward(batches);
  // A quantized block also dequantizes its largest group of matrices.
  const double scratch = format ? 4.0 * 2 * 192 * 128 : 0;
  EXPECT(static_cast<double>(memory_usage<D>().peak) <= share + 2 * whole / blocks + scratch);
  EXPECT(in_use<D>() <= share);
}

template <class D>
void steps_follow_the_plan(decoder_options options) {
  const auto weights = random_model({});
  const int ranks = read_launcher().size;
  const auto batches = micro_batches<D>();
  const auto second_step = [&] {
    const decoder<any_family, float, D> model(weights, options);
    const auto passes = model.make_pipeline();
    detail::stepper step(detail::device_for<D>(), model.parameters(), {},
                         optimizer_of<adamw>(adamw_options{.learning_rate = 1e-3}), true);
    step_result result;
    for (int round = 0; round < 2; ++round) {
      const long waits = waits_so_far();
      result = step.take([&](const detail::array&, const pipeline_options& given) {
        const auto loss = passes.train(batches, given);
        EXPECT(round == 0 || waits_so_far() == waits);
        return detail::access::of(loss).value;
      });
    }
    return result;
  };
  const step_result want = second_step();
  options.shard_weights = true;
  reset_peak_memory<D>();
  const step_result got = second_step();
  EXPECT(std::abs(got.loss / want.loss - 1) < 1e-5);
  EXPECT(std::abs(got.gradient_norm / want.gradient_norm - 1) < 1e-5);

  const decoder_workload work{.kind = D::kind,
                              .micro_batches = static_cast<std::size_t>(ranks - 1),
                              .tokens = 3,
                              .optimizer_shards = ranks};
  const std::size_t planned =
      plan_split(decoder_costs(weights, options, work), plan_devices<D>()).devices[0].cost.bytes();
  EXPECT(memory_usage<D>().peak <= planned);
  EXPECT(batches.empty() || planned < memory_usage<D>().peak * 3 / 2);
}

template <class D>
void what_needs_whole_weights_is_refused() {
  const auto weights = random_model({});
  const decoder<any_family, float, D> model(weights, {.full = true, .shard_weights = true});
  EXPECT(throws([&] { clip_grad_norm<D>(model.parameters(), 1); }, "sharded over the ranks"));
  const std::vector<std::int32_t> ids{1};
  const auto batch = pack_rows<D>(std::vector<token_row>{{ids, ids}});
  const auto stage = boost::hana::at_c<0>(model.stages());
  EXPECT(throws([&] { stage(zeros<float, D>({1, 128}), batch); }, "only in a pipeline"));
}

template <class D>
void check_on() {
  const detail::scoped_value rounds(detail::pass_context::current().lockstep_micro_batches,
                                    static_cast<std::size_t>(read_launcher().size - 1));
  weights_stay_within_their_share<D>({});
  weights_stay_within_their_share<D>(quant_format::nf4);
  steps_follow_the_plan<D>({.lora = lora_options{}});
  steps_follow_the_plan<D>({.full = true, .recompute = true});
  what_needs_whole_weights_is_refused<D>();
}

double bytes_read_by_this_thread() {
  std::string key;
  double bytes = 0;
  std::ifstream("/proc/thread-self/io") >> key >> bytes;
  EXPECT(key == "rchar:");
  return bytes;
}

}  // namespace

void check_sharding(cpu<0> /*tag*/) { check_on<cpu<0>>(); }
void check_sharding(gpu<0> /*tag*/) { check_on<gpu<0>>(); }

void check_sharded_reading(const std::filesystem::path& folder) {
  const decoder_weights<any_family> weights{checkpoint(folder)};
  communicator<cpu<0>>().barrier();
  const auto read_with = [&](const decoder_options& options) {
    const double before = bytes_read_by_this_thread();
    const decoder<any_family, float, cpu<0>> model(weights, options);
    return bytes_read_by_this_thread() - before;
  };
  const double whole = read_with({}), own = read_with({.shard_weights = true});
  // Every rank reads the tensors that are too small to share, such as norms and tables.
  double small = 0;
  for (const auto& path : checkpoint(folder).files()) {
    const safetensors_file file(path);
    for (const std::string& name : file.names()) {
      const shape extents = file.shape_of(name);
      const std::int64_t experts =
          extents.rank() > 2 ? extents[0] : 1;  // which are read one by one
      if (extents.elements() / experts < detail::shared_reading::least_elements)
        small += static_cast<double>(file.raw(name).size());
    }
  }
  detail::require(own <= small + 1.05 * (whole - small) / read_launcher().size, "a rank read ", own,
                  " of ", whole, " bytes, of which ", small, " are in small tensors");
}
