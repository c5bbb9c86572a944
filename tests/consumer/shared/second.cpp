#include "make_side.hpp"

#include <every_header.hpp>

side second_side() { return make_side(); }
