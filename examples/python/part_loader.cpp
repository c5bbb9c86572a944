// Loads the wheel's optional parts before main. Each registers its back end or transport itself.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "../common/version.hpp"

namespace {

/// A part that cannot be loaded is listed by --version, and reported now if it is `wanted`.
template <class Wanted>
void load(const char* part, const char* file, const char* remedy, Wanted wanted) {
  if (dlopen(file, RTLD_NOW | RTLD_GLOBAL) != nullptr) return;
  const char* cause = dlerror();  // NOLINT(concurrency-mt-unsafe): no thread runs yet
  const std::string problem = std::string(part) + " cannot be loaded: " + cause + "; " + remedy;
  examples::unloaded_parts().push_back(problem);
  if (wanted()) std::fprintf(stderr, "warning: %s\n", problem.c_str());
}

[[maybe_unused]] const bool loaded = [] {
#ifdef BERTH_LOAD_CUDA
  load("CUDA", "libberth_cuda.so", "install berth with the extra [cu" BERTH_CUDA_MAJOR "]",
       [] { return dlopen("libcuda.so.1", RTLD_LAZY) != nullptr; });
#endif
#ifdef BERTH_LOAD_MPI
  // NOLINTBEGIN(concurrency-mt-unsafe)
  load("MPI", "libberth_mpi.so", "install Open MPI",
       [] { return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr; });
  // NOLINTEND(concurrency-mt-unsafe)
#endif
  return true;
}();

}  // namespace
