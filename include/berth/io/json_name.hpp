// Declares `nlohmann::json`, as berth/io/checkpoint.hpp does.
#pragma once

#include <berth/io/detail/json_name.hpp>
