// Where the run-time list of devices and the element type become types.
#include <berth/models/llama.hpp>
#include <berth/tensor/host.hpp>

#include "../default_type.hpp"
#include "job.hpp"
#include "split.hpp"

namespace finetune {
namespace {

using namespace berth;

template <class T, class First, class... Rest>
loaded_model<First> load(const job& work) {
  const llama<T, First, Rest...> model(work.weights, work.model);
  return {model.make_pipeline(),
          model.parameters(),
          dtype_of<T>,
          {&memory_usage<First>, &memory_usage<Rest>...}};
}

/// The built-in model shows a split even where there is one card, or none that works.
std::string default_devices(const settings& asked) {
  if (!asked.model.empty()) return "auto";
  const auto found = parse_devices("auto");
  if (found[0].kind == device_kind::cpu) return "cpu:0,cpu:1";
  const char* cards = found.size() > 1 ? "cuda:0,cuda:1" : "cuda:0,cuda:0";
  try {
    bind_devices(cards);
    to_scalar(ones<float, gpu<0>>({}));
    to_scalar(ones<float, gpu<1>>({}));
    return cards;
  } catch (const device_error& error) {
    std::cout << "using the CPU, because " << error.what() << '\n';
    return "cpu:0,cpu:1";
  }
}

}  // namespace

int run(const settings& asked) {
  const std::string devices = asked.devices.empty() ? default_devices(asked) : asked.devices;
  return with_devices(devices, [&]<class First, class... Rest>(First, Rest...) {
    job work(asked, 1 + sizeof...(Rest));
    const dtype type = asked.type.value_or(examples::default_type<First, Rest...>());
    choose_split<First>(work, type, &plan_devices<First, Rest...>,
                        {&set_memory_limit<First>, &set_memory_limit<Rest>...});
    const auto load_as =
        type == dtype::f32
            ? &load<float, First, Rest...>
            : (type == dtype::bf16 ? &load<bf16, First, Rest...> : &load<f16, First, Rest...>);
    const loaded_model<First> model = load_as(work);
    work.loading.erase();
    return train(work, model);
  });
}

}  // namespace finetune
