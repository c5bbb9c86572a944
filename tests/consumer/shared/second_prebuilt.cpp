#include "make_side.hpp"

side second_side() { return make_side(); }
