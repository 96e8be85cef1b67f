/* Builds a kernel op by op. Types and ops are spelt as in the IR's text form.
 *
 * The first error sticks: later calls do nothing and give ROCKE_NO_VALUE, so it is enough to check
 * rocke_builder_finish. A builder belongs to one thread at a time. */

#ifndef ROCKE_BUILDER_H
#define ROCKE_BUILDER_H

#include "rocke/ir.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rocke_builder rocke_builder;
typedef uint32_t rocke_value;
#define ROCKE_NO_VALUE UINT32_MAX

/* The target must outlive it. NULL, for want of memory, counts as a builder that has failed. */
rocke_builder* rocke_builder_create(const rocke_target* target, const char* name, int32_t threads);
void rocke_builder_destroy(rocke_builder* builder);

rocke_status rocke_builder_status(const rocke_builder* builder);
/* The first error, or "". */
const char* rocke_builder_error(const rocke_builder* builder);

rocke_value rocke_builder_parameter(rocke_builder* builder, const char* name, const char* type);
/* A float is given by its bits. */
rocke_value rocke_builder_constant(rocke_builder* builder, const char* type, int64_t value);

/* Attributes, for the next op. */
void rocke_builder_int(rocke_builder* builder, const char* name, int64_t value);
void rocke_builder_ints(rocke_builder* builder, const char* name, const int64_t* values,
                        size_t count);
void rocke_builder_word(rocke_builder* builder, const char* name, const char* word);

/* Adds an op, and gives its first result, if any. The others follow it: result i is that plus i.
 * `type` is the result's where the operands do not fix it, and otherwise NULL. */
rocke_value rocke_builder_op(rocke_builder* builder, const char* name, const rocke_value* operands,
                             size_t count, const char* type);

/* Opens a loop's body, and gives its counter. Item i of the carried state is that plus 1 + i. */
rocke_value rocke_builder_for(rocke_builder* builder, rocke_value start, rocke_value stop,
                              rocke_value step, const rocke_value* state, size_t count);
/* Opens the body of a loop that runs while item 0 of its state, an i1, is true, and gives that
 * item. Item i is that plus i. */
rocke_value rocke_builder_while(rocke_builder* builder, const rocke_value* state, size_t count);
/* Open a branch's first arm; close that, and open its second. */
void rocke_builder_if(rocke_builder* builder, rocke_value condition);
void rocke_builder_else(rocke_builder* builder, const rocke_value* yielded, size_t count);
/* Closes the innermost loop or branch, and gives its first result as rocke_builder_op does. */
rocke_value rocke_builder_end(rocke_builder* builder, const rocke_value* yielded, size_t count);

/* The verified kernel, or the first error. */
rocke_status rocke_builder_finish(rocke_builder* builder, rocke_kernel** kernel);

#ifdef __cplusplus
}
#endif
#endif
