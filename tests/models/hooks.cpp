// The optional members of a family: its embedding, context, activations, final norm and names.
#include <berth/berth.hpp>

#include <nlohmann/json.hpp>

#include <generation/scoring.hpp>
#include <parallel/llama_run.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

/// Llama's blocks with every hook. Each block adds a second embedding of its token, and a tensor
/// that the latest even block has left.
struct hooked : llama_family {
  template <class T, class D>
  struct activations {
    BOOST_HANA_DEFINE_STRUCT(activations, (tensor<T, D>, hidden), (tensor<T, D>, per_token),
                             (tensor<float, D>, shared));
  };

  static config read_config(const config_reader& file) {
    config c = llama_family::read_config(file);
    c.logit_scale = 3;
    return c;
  }

  template <class T, class D>
  static auto make_embedding(const config& c, layer_loader<T, D>& load) {
    const auto table = load.values("model.second.weight", {c.vocabulary, c.hidden}, std::nullopt);
    return [table](const tensor<T, D>& embeddings, const token_batch<D>& batch) {
      return activations<T, D>{embeddings, embed(table, batch.ids), {}};
    };
  }

  template <class D>
  static tensor<float, D> make_context(const config& /*c*/, const token_batch<D>& batch) {
    return unsqueeze(cast<float>(batch.ids + batch.positions), 1) / 100;
  }

  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    return
        [index, inner = llama_family::make_block(c, load, index)](
            activations<T, D> x, const sequence_context<D>& context, const tensor<float, D>& gain) {
          x.hidden = inner(x.hidden + cast<T>(x.per_token * gain), context);
          if (x.shared.has_value()) x.hidden = x.hidden + cast<T>(x.shared);
          if (index % 2 == 0) x.shared = tanh(cast<float>(x.hidden));
          return x;
        };
  }

  template <class T, class D>
  static auto make_final_norm(const config& c, layer_loader<T, D>& load) {
    return [gain = load.values("model.gain", {c.hidden}, 5.0F)](const tensor<T, D>& x) {
      return tanh(x * gain);
    };
  }
};

decoder_weights<hooked> hooked_weights() { return {llama_json(1, {{"num_hidden_layers", 4}}), 1}; }

/// The loss and each gradient from the family's parts, called one by one on one device.
std::map<std::string, std::vector<double>> without_decoder(const row_lengths& lengths) {
  using on = cpu<0>;
  const auto weights = hooked_weights();
  const hooked::config& c = weights.config();
  const auto batch = made_up_batches<on>(lengths)[0];
  const sequence_context<on> context{
      rotary_table(batch.positions, from_vector<float, on>(c.rope.frequencies)), {}, batch.lengths};
  layer_loader<float, on> ends(weights, {.full = true}, "");
  const shape table{c.vocabulary, c.hidden};
  auto x = hooked::make_embedding(c, ends)(
      embed(ends.values("model.embed_tokens.weight", table), batch.ids), batch);
  parameter_list all;
  for (int i = 0; i < c.blocks; ++i) {
    layer_loader<float, on> load(weights, {.full = true},
                                 "model.layers." + std::to_string(i) + ".");
    x = hooked::make_block(c, load, i)(x, context, hooked::make_context(c, batch));
    all.insert(all.end(), load.parameters().begin(), load.parameters().end());
  }
  const auto normed = hooked::make_final_norm(c, ends)(x.hidden);
  const auto loss = cross_entropy(
      3 * matmul_transposed(normed, ends.values("lm_head.weight", table)), batch.targets);
  backward(loss);
  all.insert(all.end(), ends.parameters().begin(), ends.parameters().end());
  std::map<std::string, std::vector<double>> results{{"loss", values_of(loss)}};
  for (const parameter& each : all) results[each.name()] = doubles(each.gradient());
  return results;
}

/// A recurrent state: the hidden states of each sequence's first token.
template <class T, class D>
struct first_token_state {
  explicit first_token_state(const cache_plan& plan) : samples(plan.samples) {}

  static tensor<T, D> repeated_over(const std::vector<std::int64_t>& lengths, const tensor<T, D>& x,
                                    std::int64_t copies = 0) {
    std::vector<std::int64_t> index;
    std::int64_t first = 0;
    for (const std::int64_t length : lengths) {
      index.insert(index.end(), static_cast<std::size_t>(copies > 0 ? copies : length), first);
      first += length;
    }
    return index_select(x, 0, from_vector<std::int64_t, D>(index));
  }

  tensor<T, D> prefill(std::int64_t first_prompt, const std::vector<std::int64_t>& lengths,
                       const tensor<T, D>& x) {
    const auto own = repeated_over(lengths, x, samples);
    held = first_prompt == 0 ? own : concatenate(std::vector{held, own}, 0);
    return repeated_over(lengths, x);
  }
  tensor<T, D> step(const tensor<T, D>& /*x*/) const { return held; }
  void keep(const std::vector<std::int64_t>& kept) {
    held = index_select(held, 0, from_vector<std::int64_t, D>(kept));
  }
  std::size_t bytes() const { return static_cast<std::size_t>(held.size()) * sizeof(T); }

  std::int64_t samples;
  tensor<T, D> held;
};

/// Even blocks have a KV cache and that state, and odd blocks have only that state.
struct hybrid : llama_family {
  template <class T, class D>
  static auto make_block(const config& c, layer_loader<T, D>& load, int index) {
    return [index, inner = llama_family::make_block(c, load, index)](
               const tensor<T, D>& x, const sequence_context<D>& context) {
      using state = first_token_state<T, D>;
      const auto own = index % 2 == 0 ? context.cache.part(1) : context.cache;
      const auto y = x + (own.has_value() ? own.template advance<state>(context.lengths, x)
                                          : state::repeated_over(context.lengths, x));
      return index % 2 == 0 ? inner(y, context) : inner.feed_forward(y, context);
    };
  }
};

struct renamed_llama : llama_family {
  static config read_config(const config_reader& file) {
    config c = llama_family::read_config(file);
    c.names = {.embedding = "net.wte", .blocks = "net.h", .final_norm = "net.ln_f", .head = "out"};
    return c;
  }
};

}  // namespace

DEVICE_TEST("a student learns from a teacher on another device, as the manual has it") {
  const decoder<llama_family, float, D> student({llama_json(1), 1}, {.full = true});
  const decoder<llama_family, float, Other> teacher({llama_json(2, {{"vocab_size", 125}}), 2}, {});
  const auto batch = made_up_batches<D>({{5, 9}})[0];
  const auto teacher_head = teacher.template head_on<D>();  // once
  adamw optimizer(student.parameters());
  std::vector<float> curve;
  for (int step = 0; step < 10; ++step) {
    const auto loss = linear_divergence(student.hidden_states(batch), student.template head_on<D>(),
                                        teacher.template hidden_states<D>(transfer<Other>(batch)),
                                        teacher_head, batch.targets, {.beta = 0.5F});
    backward(loss);
    optimizer.step();
    optimizer.zero_grad();
    curve.push_back(to_scalar(loss));
  }
  CHECK(curve.back() < 0.9 * curve.front());
}

DEVICE_TEST("a decoder's hidden states and head give its loss, on any device") {
  const row_lengths lengths{{5, 9}};
  const decoder<hooked, float, D, Other> model(hooked_weights(), {.full = true});
  const auto batch = made_up_batches<D>(lengths)[0];
  const tensor<float, Other> hidden = model.hidden_states(batch);
  CHECK(hidden.shape() == shape{14, 16});
  CHECK(values_of(model.template hidden_states<D>(batch)) == values_of(hidden));
  const auto loss =
      linear_cross_entropy(transfer<D>(hidden), model.template head_on<D>(), batch.targets);
  backward(loss);
  const auto want = without_decoder(lengths);
  CHECK(relative_error(values_of(loss), want.at("loss")) < 1e-5);
  for (const parameter& each : model.parameters())
    CHECK(relative_error(doubles(each.gradient()), want.at(each.name())) < 1e-4);
}

DEVICE_TEST("a family's hooks give the same gradients on any split, also with recomputing") {
  const row_lengths lengths{{9, 5}};
  const auto want = without_decoder(lengths);
  for (const auto& [first, recompute] : {std::pair{1, false}, {0, true}, {3, true}}) {
    CAPTURE(first);
    const decoder<hooked, float, D, Other> model(
        hooked_weights(), {.blocks = {first, 4 - first}, .full = true, .recompute = recompute});
    const auto loss = model.make_pipeline().train(made_up_batches<D>(lengths));
    CHECK(relative_error(values_of(loss), want.at("loss")) < 1e-6);
    CHECK(model.parameters().size() + 1 == want.size());
    for (const parameter& each : model.parameters()) {
      CAPTURE(each.name());
      CHECK(relative_error(doubles(each.gradient()), want.at(each.name())) < 1e-4);
    }
  }
}

DEVICE_TEST("a family with hooks generates what it scores") {
  const decoder<hooked, float, D, Other> model(hooked_weights());
  CHECK(sampler_error<D>(model, {{5, 9, 2}, {7}, {1, 8}},
                         {.new_tokens = 5, .samples = 2, .sampling = {1}}) < 1e-4);
}

DEVICE_TEST("a block keeps any number and kind of states while generating") {
  const decoder<hybrid, float, D, Other> model({llama_json(1, {{"num_hidden_layers", 4}}), 1});
  const generation_options options{.new_tokens = 6, .samples = 2, .sampling = {1}, .max_length = 6};
  CHECK(sampler_error<D>(model, {{5, 9, 2, 4}, {7}, {1, 8}, {3, 3, 6}}, options) < 1e-4);
}

TEST_CASE("the plans of a family with hooks are not below its peaks") {
  const auto weights = hooked_weights();
  for (const bool recompute : {false, true}) {
    check_estimate<bf16, cpu<0>, cpu<1>>("hooks", weights, {.full = true, .recompute = recompute},
                                         {{80, 48}, {100}, {128}}, 1.5);
  }
  const std::size_t before = (reset_peak_memory<cpu<0>>(), memory_usage<cpu<0>>().in_use);
  const model_cost costs = generation_costs(weights, {}, {.new_tokens = 4}, {.prompts = {200}});
  generate(decoder<hooked, float, cpu<0>>(weights), made_up_prompts({200}), {.new_tokens = 4});
  CHECK(memory_usage<cpu<0>>().peak - before <=
        plan_split(costs, plan_devices<cpu<0>>()).devices[0].cost.bytes());
}

TEST_CASE("a stage of a family that passes a struct cannot be called with one tensor") {
  const auto stage =
      decoder<hooked, float, cpu<0>>(hooked_weights()).stages()[boost::hana::size_c<0>];
  check_usage_error(
      [&] { stage(zeros<float, cpu<0>>({4, 16}), made_up_batches<cpu<0>>({{4}})[0]); },
      {"several tensors", "make_pipeline"});
}

TEST_CASE("a family's own names are used for its parameters, checkpoints and adapters") {
  using model_type = decoder<renamed_llama, float, cpu<0>>;
  const decoder_weights<renamed_llama> start(llama_json(1, {{"num_hidden_layers", 1}}), 1);
  const scratch_folder whole, adapted;
  save_checkpoint(whole.path(), model_type(start, {.full = true}).parameters(), start);
  const decoder_weights<renamed_llama> weights = checkpoint(whole.path());
  for (const char* name :
       {"net.wte.weight", "net.h.0.mlp.up_proj.weight", "net.ln_f.weight", "out.weight"})
    CHECK(weights.source().value().contains(name));

  const decoder_options options{
      .lora = lora_options{.targets = {"up_proj"}, .modules_to_save = {"wte"}}};
  save_adapter(adapted.path(), model_type(weights, options).parameters(), weights, options);
  const peft_adapter adapter(adapted.path());
  const parameter_list loaded = model_type(weights, {.adapter = &adapter}).parameters();
  REQUIRE(loaded.size() == 3);
  CHECK(loaded[0].name() == "net.wte.weight");
  CHECK(loaded[1].name() == "net.h.0.mlp.up_proj.adapter.a");
}
