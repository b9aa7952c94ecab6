#include "kiln_ext.h"

static KilnValue init(void) {
    define_functions();
    define_int_vec();
    define_nd_subclass();
    define_operators();
    return kiln_none();
}

KILN_EXTENSION("kiln_ext", init)
