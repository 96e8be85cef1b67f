/* Reads, verifies, optimises, writes and lowers rocKE's IR. */

#ifndef ROCKE_IR_H
#define ROCKE_IR_H

#include "rocke/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rocke_target rocke_target;
typedef struct rocke_kernel rocke_kernel;

/* From a target pack: JSON of up to 64 MiB, nested up to 256 deep. */
rocke_status rocke_target_parse(const char* pack, size_t size, rocke_target** target);
void rocke_target_destroy(rocke_target* target);
const char* rocke_target_name(const rocke_target* target);

/* From the text form: up to 2^26 characters, nested up to 64 deep. */
rocke_status rocke_kernel_parse(const char* text, size_t size, rocke_kernel** kernel);
void rocke_kernel_destroy(rocke_kernel* kernel);

/* Calls `report`, unless it is NULL, with each fault. If there is any, gives ROCKE_ERROR_IR. */
rocke_status rocke_kernel_verify(const rocke_kernel* kernel, const rocke_target* target,
                                 void (*report)(void* context, const char* fault, size_t size),
                                 void* context);

/* Folds constants, merges equal ops and drops dead ones. On failure the kernel is unchanged. */
rocke_status rocke_kernel_optimize(rocke_kernel* kernel, const rocke_target* target);

enum { ROCKE_WITH_LINES = 1 /* keep the source lines; for LLVM IR, as a line table */ };

rocke_status rocke_kernel_serialize(const rocke_kernel* kernel, uint32_t flags, char** text);

/* The LLVM IR in a flavor such as "llvm22", or with NULL in the target's default. The kernel's
 * waits must have been derived, as they are in a bundle. */
rocke_status rocke_kernel_lower(const rocke_kernel* kernel, const rocke_target* target,
                                const char* flavor, uint32_t flags, char** llvm_ir);

#ifdef __cplusplus
}
#endif
#endif
