// Declares `nlohmann::json`. The full header takes a second to compile, so with BERTH_PREBUILT only
// code that inspects a value includes it, through io/detail/json.hpp.
#pragma once

#if defined(BERTH_PREBUILT) && __has_include(<nlohmann/json_fwd.hpp>)
#include <nlohmann/json_fwd.hpp>
#else
#include <nlohmann/json.hpp>
#endif
