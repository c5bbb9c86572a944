// The snippets of docs/tutorial.md and docs/devices.md, with the results that those pages state.
#include <berth/berth.hpp>
#include <berth/models/families.hpp>

#include "support/test.hpp"

using namespace berth;

TEST_CASE("the tutorial's tensors and gradients have the values that it gives") {
  const auto x = from_vector<float, cpu<0>>({1, 2, 3, 4, 5, 6}, {2, 3});
  const auto centred = x - mean(x, -1, keep_axis);
  const std::vector<float> values = to_vector(centred);  // -1 0 1 -1 0 1
  CHECK(values == std::vector<float>{-1, 0, 1, -1, 0, 1});

  const auto w = trainable(ones<float, cpu<1>>({3}));
  const auto y = matmul(transfer<cpu<1>>(x), w);  // matmul(x, w) would not compile
  backward(sum(y));
  const tensor<float, cpu<1>> slope = w.grad();  // 5 7 9
  CHECK(to_vector(slope) == std::vector<float>{5, 7, 9});
  w.zero_grad();

  // Rounds in the forward pass, and lets the gradient straight through.
  const auto stepped = custom_op([](const auto& in) { return cast<float>(cast<int>(in * 4)) / 4; },
                                 [](const auto& gradient, const auto&) { return gradient; }, w);
  backward(sum(stepped * 2));
  CHECK(to_vector(w.grad()) == std::vector<float>{2, 2, 2});
}

TEST_CASE("the tutorial's training loop learns") {
  const auto folder = testing::fixtures() / "models/llama-tied";
  const auto data_file = testing::fixtures() / "train/llama-tied/data.jsonl";
  const testing::scratch_folder scratch;
  const auto& out = scratch.path();
  std::vector<float> losses;

  const decoder_weights<any_family> weights = checkpoint(folder, {.quantize = quant_format::nf4});
  const lora_options adapters{.rank = 8};
  const decoder<any_family, bf16, cpu<0>, cpu<1>> model(weights, {.lora = adapters});
  const auto steps = model.make_pipeline();
  adamw optimizer(model.parameters(), {.learning_rate = 1e-3});

  const token_dataset data(data_file);
  std::vector batches{pack_rows<cpu<0>>(std::vector{data[0], data[1]}),
                      pack_rows<cpu<0>>(std::vector{data[2], data[3]})};
  // Both micro-batches divide by the tokens of the whole step.
  const auto tokens = full<std::int64_t, cpu<0>>({}, batches[0].counted + batches[1].counted);
  for (auto& batch : batches) batch.n_items = tokens;

  for (int step = 0; step < 3; ++step) {
    const auto loss = steps.train(batches);
    clip_grad_norm<cpu<0>>(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    losses.push_back(to_scalar(loss));
  }
  save_adapter(out, model.parameters(), adapters, folder);

  CHECK(losses[2] < losses[0]);
  CHECK(peft_adapter(out).options().rank == 8);
}

template <class D>
struct example_batch {
  BOOST_HANA_DEFINE_STRUCT(example_batch, (tensor<float, D>, inputs), (tensor<int, D>, labels));
};

TEST_CASE("the transfers of the page on devices do what it says") {
  std::vector<float> mine{1, 2, 3};
  const auto x = wrap<cpu<0>>(mine.data(), {3});  // no copy
  const auto y = transfer<cpu<1>>(x * 2);         // a new tensor
  transfer(y, x);                                 // into an existing one
  synchronize<cpu<0>>();                          // now `mine` is 2 4 6
  const example_batch<cpu<0>> batch{x, zeros<int, cpu<0>>({3})};
  const example_batch<cpu<1>> moved = transfer<cpu<1>>(batch);  // every member
  CHECK(mine == std::vector<float>{2, 4, 6});
  CHECK(to_vector(moved.inputs) == mine);
}
