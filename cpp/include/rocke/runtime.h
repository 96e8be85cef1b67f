/* Serves kernels from a bundle: open it, describe a problem, select, launch.
 *
 * A bundle holds code, so open only those that you trust. Its checksums guard against damage, and
 * not against forgery. HIP and comgr are found when they are first needed. */

#ifndef ROCKE_RUNTIME_H
#define ROCKE_RUNTIME_H

#include "rocke/core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rocke_bundle rocke_bundle;
typedef struct rocke_problem rocke_problem;
typedef struct rocke_selection rocke_selection;

enum {
  ROCKE_OPEN_EXACT_BUILD = 1, /* refuse a bundle that another build of the engine made */
  ROCKE_OPEN_COMPILE = 2      /* lower the IR for the local comgr, in place of the code objects */
};

/* Reads and checks all that the folder holds for one arch, such as "gfx942:xnack-". With NULL, that
 * is the arch of HIP's current device. The folder is not needed afterwards. Selections suit the
 * count of compute units of the current device, or else of another of that arch, if there is one.
 */
rocke_status rocke_bundle_open(const char* folder, const char* arch, uint32_t flags,
                               rocke_bundle** bundle);
/* Its selections stay valid. The kernels are unloaded when the last of them has gone too, which
 * first waits for the devices that loaded them. */
void rocke_bundle_close(rocke_bundle* bundle);

const char* rocke_bundle_arch(const rocke_bundle* bundle);
const char* rocke_bundle_build_id(const rocke_bundle* bundle);
/* Says why the bundle should be rebuilt, or that another build made it; or else it is "". */
const char* rocke_bundle_warning(const rocke_bundle* bundle);

/* A family's request, field by field. A problem can be changed and used again, by one thread at a
 * time. Names and values are checked when it is selected for. */
rocke_status rocke_problem_create(const char* family, rocke_problem** problem);
void rocke_problem_destroy(rocke_problem* problem);
rocke_status rocke_problem_set_int(rocke_problem* problem, const char* name, int64_t value);
rocke_status rocke_problem_set_float(rocke_problem* problem, const char* name, double value);
rocke_status rocke_problem_set_text(rocke_problem* problem, const char* name, const char* value);

/* ROCKE_OK, or ROCKE_ERROR_UNSUPPORTED with each candidate's reason in rocke_last_error, whose
 * last line is the problem as a line of a file of shapes for `rocke bundle`. A malformed problem is
 * ROCKE_ERROR_ARGUMENT. Neither of these two needs a GPU. */
rocke_status rocke_bundle_supports(const rocke_bundle* bundle, const rocke_problem* problem);
rocke_status rocke_bundle_select(const rocke_bundle* bundle, const rocke_problem* problem,
                                 rocke_selection** selection);
void rocke_selection_destroy(rocke_selection* selection);

/* As Python's `Choice.kernel_id` and `Choice.candidate`. */
const char* rocke_selection_kernel_id(const rocke_selection* selection);
const char* rocke_selection_candidate(const rocke_selection* selection);
/* 0 if the bundle may lack the kernels that the rules prefer. These are right all the same. */
int rocke_selection_is_exact(const rocke_selection* selection);
/* Unless it is exact, the problem as a line of a file of shapes for `rocke bundle`; or else "". */
const char* rocke_selection_missing(const rocke_selection* selection);
size_t rocke_selection_workspace_bytes(const rocke_selection* selection);

/* The kernels, in launch order. One with an empty grid is not launched. Any result may be NULL. */
size_t rocke_selection_kernel_count(const rocke_selection* selection);
rocke_status rocke_selection_kernel(const rocke_selection* selection, size_t index,
                                    const char** name, uint32_t grid[3], uint32_t* threads);

/* Loads the kernels on the current device now, which the first launch there would do otherwise.
 * After it, a launch only queues kernels, and so can be captured in a graph. */
rocke_status rocke_selection_prepare(const rocke_selection* selection);

typedef struct rocke_array {
  const char* name; /* as in Python: "a", "q", "block_table" */
  const void* data; /* on the device, as the problem describes it; NULL only if it is empty */
} rocke_array;

/* Queues the kernels on a hipStream_t of the current device. It takes just the arrays that the
 * kernels use. The workspace is aligned to 16 bytes, and serves one launch at a time.
 * No length or index on the device takes an access outside the sizes that the problem states.
 * A packed tensor, or a cache of pages or entries, of unstated size ends with its allocation.
 * If the workspace or a written array shares a byte with another array, that is
 * ROCKE_ERROR_ARGUMENT and nothing is queued, unless the family can work in place on the two and
 * they lie just alike. So it is if the two may share one, since a size is not stated and HIP does
 * not show them to be in different allocations. */
rocke_status rocke_selection_launch(const rocke_selection* selection, const rocke_array* arrays,
                                    size_t count, void* workspace, size_t workspace_bytes,
                                    void* stream);

/* A function of the HIP library that rocKE uses, for a program that does not link one. */
rocke_status rocke_hip_function(const char* name, void** function);

#ifdef __cplusplus
}
#endif
#endif
