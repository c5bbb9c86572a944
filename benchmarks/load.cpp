// Loading a cached checkpoint, against reading its bytes to the same device.
//   load [DEVICE [GIB]]      writes the checkpoint under $TMPDIR, and removes it afterwards
#include <berth/detail/backend/cpu/device.hpp>
#include <berth/io/checkpoint.hpp>
#include <berth/io/detail/file.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>
#include <berth/train/detail/content_hashes.hpp>

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <fstream>

using namespace berth;
namespace fs = std::filesystem;

namespace {

struct sample {
  double seconds = 0;
  double extra_mib = 0;  ///< the peak of host memory, less the weights that stay there
};

/// Runs `work` in a new process, so that no run inherits another's memory or its peak.
sample in_child(const std::function<sample()>& work) {
  void* shared =
      mmap(nullptr, sizeof(sample), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  detail::require(shared != MAP_FAILED, "cannot map a page");
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    try {
      *static_cast<sample*>(shared) = work();
      _exit(0);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
      _exit(1);
    }
  }
  int status = 1;
  detail::require(child > 0 && waitpid(child, &status, 0) == child && status == 0, "a run failed");
  const sample result = *static_cast<sample*>(shared);
  munmap(shared, sizeof(sample));
  return result;
}

/// `load(tag)` returns what it has loaded, which is freed only after the measurement.
template <class Load>
std::function<sample()> measured(const std::string& device, Load load) {
  return [=] {
    return with_devices<1>(device, [&]<Device D>(D tag) {
      to_vector(from_vector<float, D>({1.0F}));  // starts the device
      const double start = detail::steady_seconds();
      [[maybe_unused]] const auto loaded = load(tag);
      synchronize<D>();
      const double seconds = detail::steady_seconds() - start;
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      const std::size_t staying = Cpu<D> ? memory_usage<D>().in_use : 0;
      return sample{
          seconds,
          (static_cast<double>(usage.ru_maxrss) - static_cast<double>(staying) / 1024) / 1024};
    });
  };
}

template <class T>
auto loading(const fs::path& folder, std::optional<quant_format> format = {}) {
  return [=]<Device D>(D /*tag*/) {
    const checkpoint model(folder, {.quantize = format});
    std::vector<weight<T, D>> weights;
    for (const std::string& name : model.names()) weights.push_back(model.load_weight<T, D>(name));
    return weights;
  };
}

/// As a training run loads: meanwhile a thread hashes every byte, for --resume.
template <class T>
auto checking(const fs::path& folder, std::optional<quant_format> format = {}) {
  return [=]<Device D>(D tag) {
    const checkpoint model(folder);
    const std::uint64_t sample = model.sample_fingerprint();
    auto hash = std::async(std::launch::async, [&] { return detail::hash_tensors(model, false); });
    auto weights = loading<T>(folder, format)(tag);
    return std::pair(std::move(weights), sample + hash.get());
  };
}

/// The floor: the whole file into one block of the device's memory.
auto reading(const fs::path& folder) {
  return [=]<Device D>(D /*tag*/) {
    const detail::input_file file(folder / "model.safetensors");
    auto bytes = empty<std::uint8_t, D>({file.size()});
    detail::device_for<D>().upload(
        bytes.mutable_data(), file.size(),
        [&](void* to, std::size_t offset, std::size_t count) { file.read(to, offset, count); });
    return bytes;
  };
}

void write_checkpoint(const fs::path& folder, int tensors, const shape& extents) {
  fs::create_directory(folder);
  std::ofstream(folder / "config.json") << "{}";
  in_child([&] {
    const auto values = random_normal<bf16, cpu<0>>(extents, 1);
    safetensors_writer writer;
    for (int i = 0; i < tensors; ++i)
      writer.add(detail::text("model.layers.", i, ".mlp.up_proj.weight"), values);
    writer.save(folder / "model.safetensors");
    return sample{};
  });
}

/// The candidates take turns. Prints each one's median, also as a multiple of the first's.
void compare(const std::vector<std::pair<const char*, std::function<sample()>>>& candidates) {
  constexpr std::size_t rounds = 5;
  std::vector<std::vector<sample>> samples(candidates.size());
  // A virtual machine is slow to hand out memory that it has not used lately.
  for (const auto& [name, work] : candidates) in_child(work);
  for (std::size_t run = 0; run < rounds * candidates.size(); ++run)
    samples[run % candidates.size()].push_back(
        in_child(candidates[run % candidates.size()].second));
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    std::ranges::sort(samples[i], {}, &sample::seconds);
    const double seconds = samples[i][rounds / 2].seconds;
    std::printf("  %-22s %9.1f ms %6.2f x %6.0f MiB of host memory beyond the weights\n",
                candidates[i].first, 1e3 * seconds, seconds / samples[0][rounds / 2].seconds,
                std::ranges::max(samples[i], {}, &sample::extra_mib).extra_mib);
  }
}

void run(const fs::path& scratch, const std::string& device, int gib) {
  const fs::path large = scratch / "large";
  write_checkpoint(large, 32 * gib, {4096, 4096});
  std::printf("%d GiB of bf16 in %d tensors, onto %s (target: 1.3 x and 512 MiB as stored)\n", gib,
              32 * gib, device.c_str());
  compare({{"reading the bytes", measured(device, reading(large))},
           {"loading as stored", measured(device, loading<bf16>(large))},
           {"converting to f16", measured(device, loading<f16>(large))}});
  std::puts("the same, and hashed for --resume (target: 1.1 x)");
  compare({{"loading as stored", measured(device, loading<bf16>(large))},
           {"with the hash", measured(device, checking<bf16>(large))}});
  compare({{"converting to f32", measured(device, loading<float>(large))},
           {"with the hash", measured(device, checking<float>(large))}});
  compare({{"quantizing to NF4", measured(device, loading<bf16>(large, quant_format::nf4))},
           {"with the hash", measured(device, checking<bf16>(large, quant_format::nf4))}});

  write_checkpoint(scratch / "few", 1000, {32, 32});
  write_checkpoint(scratch / "many", 10'000, {32, 32});
  std::puts("small tensors (linear time is 10 x)");
  compare({{"1,000 tensors", measured(device, loading<bf16>(scratch / "few"))},
           {"10,000 tensors", measured(device, loading<bf16>(scratch / "many"))}});
}

}  // namespace

int main(int argc, char** argv) {
  std::string scratch;
  int status = 0;
  try {
    const int gib = argc > 2 ? detail::natural_number(argv[2]) : 4;
    detail::require(gib > 0 && gib <= 1024 && argc <= 3, "usage: load [DEVICE [GIB]]");
    std::string name = fs::temp_directory_path() / "berth-load-XXXXXX";
    detail::require_call(mkdtemp(name.data()) != nullptr, "create", name);
    scratch = name;
    run(scratch, argc > 1 ? argv[1] : "cpu:0", gib);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "load: %s\n", error.what());
    status = 1;
  }
  std::error_code ignored;
  if (!scratch.empty()) fs::remove_all(scratch, ignored);
  return status;
}
