// Which GPU a tag means: device lists, launchers and binding.
#include <berth/tensor/binding.hpp>
#include <berth/tensor/detail/registry.hpp>

#include <map>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

using variables = std::map<std::string, std::string>;

detail::backend& cuda() { return detail::backend_of(device_kind::gpu); }

/// Sets environment variables and the number of visible GPUs, until the end of the scope.
// NOLINTBEGIN(concurrency-mt-unsafe): only the main thread reads the environment
class pretend {
 public:
  explicit pretend(variables values, int gpus = 0) : values_(std::move(values)) {
    for (const auto& [name, value] : values_) setenv(name.c_str(), value.c_str(), 1);
    visible = gpus;
    cuda().count = [](std::string& why) {
      why = "there is no driver";
      return visible;
    };
    // Opening a GPU only tells which one was chosen.
    cuda().open = [](const detail::device_request& request) -> std::unique_ptr<detail::device> {
      throw std::runtime_error("GPU " + std::to_string(request.id.index));
    };
  }
  pretend(const pretend&) = delete;
  pretend& operator=(const pretend&) = delete;
  ~pretend() {
    for (const auto& entry : values_) unsetenv(entry.first.c_str());
    cuda() = real_;
  }

 private:
  static inline int visible = 0;
  variables values_;
  detail::backend real_ = cuda();
};
// NOLINTEND(concurrency-mt-unsafe)

/// What `gpu<ordinal>` becomes in a new process that binds `list`, if that is not empty.
std::string gpu_of(int ordinal, std::string_view list = "") {
  return message_of([&] {
    detail::registry fresh;
    if (!list.empty()) fresh.bind(parse_devices(list));
    fresh.open(device_kind::gpu, ordinal);
  });
}

const variables torchrun{
    {"RANK", "5"}, {"WORLD_SIZE", "8"}, {"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "4"}};
const variables mpirun{{"OMPI_COMM_WORLD_RANK", "5"},
                       {"OMPI_COMM_WORLD_SIZE", "8"},
                       {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
const variables srun{{"SLURM_PROCID", "5"},
                     {"SLURM_STEP_NUM_TASKS", "8"},
                     {"SLURM_LOCALID", "1"},
                     {"SLURM_NODEID", "2"},
                     {"SLURM_STEP_TASKS_PER_NODE", "2(x2),4"}};

}  // namespace

TEST_CASE("a device list is read as people write it") {
  CHECK(parse_devices(" cuda:1 , cpu,cuda:0\r\n") == std::vector<device_id>{{device_kind::gpu, 1},
                                                                            {device_kind::cpu, 0},
                                                                            {device_kind::gpu, 0}});
  for (const std::string& bad : std::vector<std::string>{"", "gpu:0", "cuda:", "cuda:-1", "cuda:1x",
                                                         "cuda:99999999999", "0"})
    check_mentions(message_of<usage_error>([&] { parse_devices("cpu:0," + bad); }),
                   {"'" + bad + "'", "cuda:N"});
  check_mentions(message_of<device_error>([] { parse_devices("cpu:64"); }), {"cpu:64"});
}

TEST_CASE("alone, gpu<N> is GPU N unless a list says otherwise") {
  const pretend machine({}, 4);
  CHECK(gpu_of(2) == "GPU 2");
  CHECK(gpu_of(0, "cuda:1") == "GPU 1");
  CHECK(gpu_of(1, "cuda:0,cuda:0") == "GPU 0");
  check_mentions(gpu_of(1, "cuda:3"), {"gpu<1>", "not bound"});
  check_mentions(gpu_of(7), {"gpu<7> (cuda:7)", "not there", "4 GPUs"});
  CHECK(parse_devices("auto").size() == 4);
}

TEST_CASE("under each launcher, ranks take GPUs that do not collide") {
  for (const variables& launcher : {torchrun, mpirun, srun}) {
    const pretend machine(launcher, 8);
    CHECK(read_launcher().rank == 5);
    CHECK(read_launcher().size == 8);
    CHECK(gpu_of(0) == "GPU 1");
    CHECK(gpu_of(1) == "GPU 5");
    CHECK(gpu_of(0, "cuda:1") == "GPU 5");
    CHECK(parse_devices("auto").size() == 2);
    check_mentions(gpu_of(2), {"cuda:9", "local rank 1 of 4"});
  }
}

TEST_CASE("without LOCAL_WORLD_SIZE, ranks on several machines still get their own GPUs") {
  for (const variables& told : {variables{{"LOCAL_RANK", "1"}}, variables{}}) {
    const pretend job({{"RANK", "5"}, {"WORLD_SIZE", "8"}});
    const pretend machine(told, 4);
    CHECK(gpu_of(0) == "GPU 1");
    CHECK(parse_devices("auto").size() == 1);
    const pretend hidden({}, 1);
    CHECK(gpu_of(0) == "GPU 0");
  }
  for (const variables& launcher : {mpirun, srun}) {
    const pretend script({{"RANK", "5"}, {"WORLD_SIZE", "8"}});
    const pretend machine(launcher, 8);
    CHECK(read_launcher().launcher == launcher_kind::torchrun);
    CHECK(gpu_of(1) == "GPU 5");
  }
}

TEST_CASE("a task that sees only its own GPUs counts them from 0") {
  {
    const pretend machine(srun, 2);
    CHECK(gpu_of(1) == "GPU 1");
  }
  const pretend job(srun);
  const pretend machine({{"SLURM_GPUS_PER_TASK", "4"}}, 4);
  CHECK(gpu_of(0) == "GPU 0");
}

TEST_CASE("the innermost launcher counts, and a batch script is no launcher") {
  const pretend script({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}});
  CHECK(read_launcher().launcher == launcher_kind::none);
  const pretend outer(srun);
  const pretend inner(torchrun);
  CHECK(read_launcher().launcher == launcher_kind::torchrun);
}

TEST_CASE("launcher variables that make no sense are named") {
  for (const auto& [rank, words] : {std::pair("two", "RANK is 'two'"), {"2", "rank 2 of 2"}}) {
    const pretend job({{"RANK", rank}, {"WORLD_SIZE", "2"}});
    check_mentions(message_of<usage_error>(read_launcher), {words});
  }
}

TEST_CASE("a device that is not there is named with the reason, and the process goes on") {
  const pretend machine({}, 0);
  check_mentions(message_of<device_error>(synchronize<gpu<3>>), {"gpu<3> (cuda:3)", "no driver"});
  check_mentions(message_of<device_error>([] { bind_devices("cpu:0,cuda:1"); }), {"cuda:1"});
  CHECK(parse_devices("auto") == std::vector<device_id>{{device_kind::cpu, 0}});
  CHECK(device_name<cpu<0>>() == "cpu<0> (cpu:0)");
}

TEST_CASE("a tag may be bound before its first use, and not after") {
  detail::registry fresh;
  detail::registry::instance().enable_cpus();
  fresh.bind(parse_devices("cpu:3,cpu:2"));
  CHECK(fresh.open(device_kind::cpu, 1).name() == "cpu<1> (cpu:2)");
  check_mentions(message_of<usage_error>([&] { fresh.bind(parse_devices("cpu:5,cpu:6")); }),
                 {"cpu<1> (cpu:2)", "already in use", "cpu:6"});
  CHECK(fresh.open(device_kind::cpu, 0).name() == "cpu<0> (cpu:3)");
}

TEST_CASE("with_devices turns a list into tags") {
  const auto names = []<class... D>(D...) { return (... + detail::tag_name(D::kind, D::ordinal)); };
  CHECK(with_devices("cpu:0,cpu:1", names) == "cpu<0>cpu<1>");
  check_mentions(message_of([&] { with_devices<1>("cpu:0,cpu:1", names); }), {"at most 1"});
  check_mentions(message_of([&] { with_devices("cpu:0,cuda:0", names); }), {"mixes"});
}
