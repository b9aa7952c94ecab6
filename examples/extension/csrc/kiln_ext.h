/* Each file registers its own part. The host remembers a failure, so none need test for one. */
#include <tensorkiln.h>

void define_functions(void);
void define_int_vec(void);
void define_nd_subclass(void);
void define_operators(void);
