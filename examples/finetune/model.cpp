// Where the run-time list of devices and the element type become types.
#include <berth/tensor/host.hpp>
#include <berth/train/agreement.hpp>
#include <berth/train/compute_type.hpp>

#include "job.hpp"

namespace finetune {
namespace {

using namespace berth;

template <class... D>
const decoder_options& plan(job& work, dtype type, device_kind kind) try {
  return work.training->plan<D...>(type);
} catch (const out_of_memory& error) {
  const auto limited = agreed_devices<D...>(work.options.memory_limits);
  throw out_of_memory(work.with_advice(error.what(), type, kind, limited, agreed_devices<D...>()));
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
  with_devices(devices, [](auto...) {});  // a bad list is refused before any file is read
  job work(asked, parse_devices(devices).size());
  return with_type_and_devices(
      asked.type, devices, [&]<class T, class First, class... Rest>(T, First, Rest...) {
        const decoder<any_family, T, First, Rest...> model(
            work.weights, plan<First, Rest...>(work, dtype_of<T>, First::kind));
        work.loading.erase();
        return work.training->run(model);
      });
}

}  // namespace finetune
