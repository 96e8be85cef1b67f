/* What the emulator's library offers beside the HIP module API.
 *
 * Settings, faults and counters belong to the calling thread. Modules and functions are HIP's
 * hipModule_t and hipFunction_t, and a status is a hipError_t. */
#ifndef ROCKE_EMULATOR_H
#define ROCKE_EMULATOR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct rocke_emulator_counters {
  uint64_t workgroups, waves;
  /* Instructions executed, once a wave. */
  uint64_t salu, valu, mfma, smem, vmem, lds, branch, wait, barrier;
  uint64_t global_bytes_read, global_bytes_written, lds_bytes_read, lds_bytes_written;
  /* Extra LDS cycles. Counted only while checking. */
  uint64_t lds_bank_conflicts;
} rocke_emulator_counters;

/* The message of the last failure, or NULL, and in `kind` its name, such as "lds_race". Both last
 * until the thread's next call of this function. */
const char* rocke_emulator_take_fault(const char** kind);

/* The sums over the launches since the last call. */
void rocke_emulator_take_counters(rocke_emulator_counters* counters);

/* What kernels moved to and from the bytes from `begin` up to `end`. An access is one lane's, or a
 * scalar load, and counts where its first byte lies. */
typedef struct rocke_emulator_traffic {
  uint64_t begin, end;
  uint64_t reads, bytes_read, writes, bytes_written;
} rocke_emulator_traffic;

/* Later launches add to each of these, which must last until the thread's next such call. */
void rocke_emulator_count_traffic(rocke_emulator_traffic* ranges, size_t count);

/* Both return the previous setting. The defaults come from ROCKE_EMULATOR_CHECK and
 * ROCKE_EMULATOR_INSTRUCTION_LIMIT. The limit is on the instructions that one workgroup executes
 * without reaching new global memory. */
int rocke_emulator_set_checking(int on);
uint64_t rocke_emulator_set_instruction_limit(uint64_t limit);

/* Makes SIGINT stop the launches of one thread, a pthread_t, and still reach the program's own
 * handler. By default, and with 0, no launch is stopped. */
void rocke_emulator_set_interruptible_thread(uint64_t thread);

/* As hipModuleLoadData, but for an image of known size and for any emulated target. */
int rocke_emulator_load(void** module, const void* image, size_t size);

/* The name of a module's kernel; NULL past the last one. */
const char* rocke_emulator_kernel_name(void* module, size_t index);

/* The size of a kernel's explicit argument; -1 past the last one. */
int64_t rocke_emulator_argument_size(void* function, size_t index);

/* One line an instruction: address, size, whether it can be run, mnemonic, registers. A dual issue
 * has two mnemonics, joined by "::". It lasts until the thread's next call of this function. NULL
 * if there is no such module. */
const char* rocke_emulator_listing(void* module);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
