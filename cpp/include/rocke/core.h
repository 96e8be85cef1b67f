/* What every part of rocKE's C interface shares: status codes, errors and versions.
 *
 * No exception leaves a function. Strings are UTF-8 and end in a zero. A function that takes a
 * const handle may be called from any number of threads at once. Every destroy accepts NULL. */

#ifndef ROCKE_CORE_H
#define ROCKE_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of these headers, and of how a bundle's kernels are called. */
#define ROCKE_ABI_VERSION 1

typedef enum rocke_status {
  ROCKE_OK = 0,
  ROCKE_ERROR_ARGUMENT = 1,    /* a null, a malformed problem, a missing array */
  ROCKE_ERROR_IR = 2,          /* a kernel is ill-formed, or has no lowering */
  ROCKE_ERROR_FORMAT = 3,      /* a target pack or a bundle is missing, damaged or too large */
  ROCKE_ERROR_VERSION = 4,     /* a format or a build that this engine will not read */
  ROCKE_ERROR_ARCH = 5,        /* the bundle is for other GPUs */
  ROCKE_ERROR_UNSUPPORTED = 6, /* no kernel serves the problem */
  ROCKE_ERROR_COMPILE = 7,     /* comgr is missing, or it failed */
  ROCKE_ERROR_LAUNCH = 8,      /* HIP is missing, or it failed */
  ROCKE_ERROR_MEMORY = 9,
  ROCKE_ERROR_INTERNAL = 10
} rocke_status;

/* Why this thread's last failed call failed. It stays valid until the thread's next failure. */
const char* rocke_last_error(void);

/* Releases a string that a function gave through a `char**`. */
void rocke_free(char* text);

const char* rocke_engine_version(void);

/* A SHA-256 of the engine's sources, in hexadecimal. */
const char* rocke_build_id(void);

#ifdef __cplusplus
}
#endif
#endif
