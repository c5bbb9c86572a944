#include "make_side.hpp"

#include <every_header.hpp>

side first_side() { return make_side(); }
