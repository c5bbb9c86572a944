// The file of docs/families.md that puts a family into the programs.
#include "olmo2.hpp"

#include <berth/models/families.hpp>

using outside::olmo2;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only if memory is out before main
const bool olmo2_registered = berth::register_family<olmo2>();
