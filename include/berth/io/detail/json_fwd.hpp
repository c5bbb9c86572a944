// Declares `nlohmann::json`. Defining it takes a compiler a second, so with BERTH_PREBUILT only
// code that looks into a value includes io/detail/json.hpp.
#pragma once

#if defined(BERTH_PREBUILT) && __has_include(<nlohmann/json_fwd.hpp>)
#include <nlohmann/json_fwd.hpp>
#else
#include <nlohmann/json.hpp>
#endif
