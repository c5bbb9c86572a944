// Declares `nlohmann::json`. Defining it takes a compiler a second, so only code that looks into a
// value includes io/json.hpp.
#pragma once

#if __has_include(<nlohmann/json_fwd.hpp>)
#include <nlohmann/json_fwd.hpp>
#else
#include <nlohmann/json.hpp>
#endif
