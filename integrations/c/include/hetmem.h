// libhetmem: memory pools and budgets for the host, NUMA nodes, GPUs and disks.
//
// A function that can fail returns a status, and hetmem_last_error() says why. It then leaves its
// outputs alone. Any function can be called on any thread. A null argument is an error unless its
// description allows it. A handle must not be used during or after its destruction. Text is UTF-8.
//
// A forked child can make new handles, and can free and destroy what it inherits, which does
// nothing to the parent. Any other use of an inherited handle is HETMEM_ERROR_UNAVAILABLE.

#ifndef HETMEM_H
#define HETMEM_H

// Generated from the library's source by `cargo xtask test-c --update-header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The outcome of a call. Later versions may add errors.
typedef enum hetmem_status {
  // It succeeded.
  HETMEM_OK = 0,
  // A limit, a budget, a device or a disk has no room.
  HETMEM_ERROR_OUT_OF_MEMORY = 1,
  // An argument is wrong, as a null, freed or foreign pointer is.
  HETMEM_ERROR_INVALID_INPUT = 2,
  // This backend or machine cannot do what was asked.
  HETMEM_ERROR_UNSUPPORTED = 3,
  // A driver or a device is missing, or the handle is from before a fork.
  HETMEM_ERROR_UNAVAILABLE = 4,
  // The operating system refused for want of a permission.
  HETMEM_ERROR_PERMISSION_DENIED = 5,
  // The time ran out while a stream's work was still running.
  HETMEM_ERROR_TIMED_OUT = 6,
  // A read, a write or another system call failed.
  HETMEM_ERROR_IO = 7,
  // A GPU's driver reported a failure.
  HETMEM_ERROR_DEVICE = 8,
  // The library has a bug.
  HETMEM_ERROR_INTERNAL = 9,
} hetmem_status;

// One limit for several pools and leases. When it runs short, its pools give back idle memory.
typedef struct hetmem_budget hetmem_budget;

// Bytes that are reserved against a budget, for memory that the program gets elsewhere.
typedef struct hetmem_lease hetmem_lease;

// Serves blocks of any size from one backend, and keeps freed memory for reuse.
typedef struct hetmem_pool hetmem_pool;

// A GPU's queue of work. It can be used with any pool.
typedef struct hetmem_stream hetmem_stream;

// How to allocate. Each field's default is zero, so set only those that you need.
typedef struct hetmem_options {
  // As for `hetmem_alloc`.
  const struct hetmem_stream *stream;
  // A power of two. The backend's own alignment, of at least 64 bytes, always holds.
  size_t alignment;
  // How long to wait for others to free memory, or for ever if it is negative.
  int64_t timeout_ms;
  // The name under which a tracker counts the block. Each distinct one is kept for good.
  const char *label;
  // Whether the new bytes must be zero.
  bool zeroed;
} hetmem_options;

// A budget's figures at one moment.
typedef struct hetmem_budget_stats {
  // The most that it allows.
  uint64_t limit_bytes;
  // What its pools, its leases and the budgets inside it hold.
  uint64_t held_bytes;
  // The most that they have held.
  uint64_t peak_bytes;
  // What could be had now, with no pool giving anything back.
  uint64_t available_bytes;
} hetmem_budget_stats;

// Where bytes are read or written.
typedef struct hetmem_place {
  // The block's pool, or null for ordinary host memory of the program's.
  const struct hetmem_pool *pool;
  // The pointer that the pool returned, or the program's memory.
  const void *ptr;
  // The bytes to skip.
  size_t offset;
} hetmem_place;

// A pool's figures at one moment.
typedef struct hetmem_pool_stats {
  // Bytes in blocks that are in use, as the pool has rounded them.
  uint64_t live_bytes;
  // Bytes that are free, cached by a thread or waiting for a stream.
  uint64_t idle_bytes;
  // Bytes held from the backend: the live ones and the idle ones.
  uint64_t reserved_bytes;
  // The most bytes ever held from the backend.
  uint64_t peak_reserved_bytes;
} hetmem_pool_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *hetmem_version(void);

// Allocates `size` bytes, whose values are unspecified. With a `stream`, which may be null, the
// block can be one that earlier work on that stream still uses, so use it in that stream's order.
//
// The pointer is never null. For zero bytes or on disk it only identifies the block.
enum hetmem_status hetmem_alloc(const struct hetmem_pool *pool,
                                size_t size,
                                const struct hetmem_stream *stream,
                                void **out);

// Like `hetmem_alloc`, with more to choose. `options` may be null.
enum hetmem_status hetmem_alloc_with(const struct hetmem_pool *pool,
                                     size_t size,
                                     const struct hetmem_options *options,
                                     void **out);

// Gives the block at `*ptr` a new size, keeps its label and the bytes that fit, and updates `*ptr`.
// It stays in place where it can. Otherwise it is copied, which waits for its streams and needs
// room for both sizes at once. On failure the block is as it was, and shrinking needs no room. No
// other thread may use the block meanwhile. `options` may be null.
enum hetmem_status hetmem_resize(const struct hetmem_pool *pool,
                                 void **ptr,
                                 size_t size,
                                 const struct hetmem_options *options);

// Frees a block without waiting for the GPU. Its memory is reused only behind the work now queued
// on `stream`, which may be null, and on the streams that it was allocated, used or copied on.
//
// Null, a pointer that has been freed and one that this pool did not return are errors.
enum hetmem_status hetmem_free(const struct hetmem_pool *pool,
                               void *ptr,
                               const struct hetmem_stream *stream);

// Notes that work on `stream` uses the block, so that copies and the reuse of its memory wait for
// that stream too. It does not make `stream` wait for anything.
enum hetmem_status hetmem_use_on(const struct hetmem_pool *pool,
                                 const void *ptr,
                                 const struct hetmem_stream *stream);

// Gives the size that the block was last asked to have.
enum hetmem_status hetmem_get_size(const struct hetmem_pool *pool, const void *ptr, size_t *out);

// Makes a budget on the memory of `backend`, which is named as for `hetmem_pool_create`. `limit`
// is a size such as "4GiB", a share such as "50%" or "25% available", or "auto".
enum hetmem_status hetmem_budget_create(const char *backend,
                                        const char *limit,
                                        struct hetmem_budget **out);

// Makes a budget inside `budget`, which errors call `name`. A share in `limit` is of the outer one.
enum hetmem_status hetmem_budget_create_nested(const struct hetmem_budget *budget,
                                               const char *name,
                                               const char *limit,
                                               struct hetmem_budget **out);

// Reads the budget's figures.
enum hetmem_status hetmem_budget_get_stats(const struct hetmem_budget *budget,
                                           struct hetmem_budget_stats *out);

// Gives up the handle. The limit stays for the pools, leases and budgets that are under it.
enum hetmem_status hetmem_budget_destroy(struct hetmem_budget *budget);

// Reserves `bytes` for `holder`, the name that errors show. If there is no room even after pools
// have given back their idle memory, it waits up to `timeout_ms`, or for ever if that is negative.
enum hetmem_status hetmem_lease_create(const struct hetmem_budget *budget,
                                       const char *holder,
                                       uint64_t bytes,
                                       int64_t timeout_ms,
                                       struct hetmem_lease **out);

// Reserves `bytes` more, as `hetmem_lease_create` does. On failure the lease is unchanged.
enum hetmem_status hetmem_lease_grow(const struct hetmem_lease *lease,
                                     uint64_t bytes,
                                     int64_t timeout_ms);

// Releases `bytes`, or everything if the lease has less.
enum hetmem_status hetmem_lease_shrink(const struct hetmem_lease *lease, uint64_t bytes);

// Releases all of the lease's bytes.
enum hetmem_status hetmem_lease_destroy(struct hetmem_lease *lease);

// Copies `size` bytes between places that do not overlap, behind the streams that use their blocks.
//
// With a null `stream` it copies between any two kinds of memory, and returns when it is done.
// Otherwise it only queues the copy. Both places must then be blocks, and one on the stream's GPU.
enum hetmem_status hetmem_copy(struct hetmem_place dst,
                               struct hetmem_place src,
                               size_t size,
                               const struct hetmem_stream *stream);

// Sets `size` bytes to `byte`. With a null `stream` it returns when it is done. Otherwise it only
// queues the work, and `dst` must be on the stream's GPU.
enum hetmem_status hetmem_fill(struct hetmem_place dst,
                               uint8_t byte,
                               size_t size,
                               const struct hetmem_stream *stream);

// Makes a pool on `backend`: "host", "numa:N", "cuda:N", "rocm:N", "pinned:cuda:N",
// "pinned:rocm:N" or "disk". `limit` is the most that it holds, written as for
// `hetmem_budget_create`. `limit` and `budget` may be null.
enum hetmem_status hetmem_pool_create(const char *backend,
                                      const char *limit,
                                      const struct hetmem_budget *budget,
                                      struct hetmem_pool **out);

// Makes a pool from a configuration such as `{"backend": "disk", "dir": "/scratch"}`. The manual
// lists the fields, and an error names the one that is wrong. `budget` may be null.
enum hetmem_status hetmem_pool_create_from_json(const char *json,
                                                const struct hetmem_budget *budget,
                                                struct hetmem_pool **out);

// Reads the pool's figures.
enum hetmem_status hetmem_pool_get_stats(const struct hetmem_pool *pool,
                                         struct hetmem_pool_stats *out);

// Writes who holds the pool's memory, by label, to the JSON file `path`, which `memory-probe
// report` turns into a page. The pool's configuration must have a "tracker".
enum hetmem_status hetmem_pool_write_snapshot(const struct hetmem_pool *pool, const char *path);

// Writes out what the pool's "tracker" has recorded for its "record_to" file, and fails if any write
// to that has failed. Destroying the pool writes it out too, but reports no failure.
enum hetmem_status hetmem_pool_flush_trace(const struct hetmem_pool *pool);

// Gives idle memory back to the backend, after waiting for the streams that may still use it.
// `released_bytes` may be null.
enum hetmem_status hetmem_pool_trim(const struct hetmem_pool *pool, size_t *released_bytes);

// Frees the blocks that are still live, waits for their streams, and gives all memory back.
enum hetmem_status hetmem_pool_destroy(struct hetmem_pool *pool);

// The message of this thread's last failed call, or "" if there has been none. It is valid until
// the thread's next failure. While a thread is exiting, as in `atexit`, messages can be lost.
const char *hetmem_last_error(void);

// Makes a stream on the GPU of a pool of device or pinned memory. It does not wait for the
// default stream.
enum hetmem_status hetmem_stream_create(const struct hetmem_pool *pool, struct hetmem_stream **out);

// Wraps the program's own `cudaStream_t`, `CUstream` or `hipStream_t` on the GPU of `pool`. Null
// is the default stream, and the per-thread stream is refused. Wrap each stream only once.
//
// A pool may need the native stream after `hetmem_stream_destroy`. It must stay valid until
// `release(context)` is called, once and on any thread, which only follows a success. If `release`
// is null, it must stay valid until this handle and every pool that it was used with are destroyed.
enum hetmem_status hetmem_stream_wrap(const struct hetmem_pool *pool,
                                      void *native,
                                      void (*release)(void *context),
                                      void *context,
                                      struct hetmem_stream **out);

// Gives the `cudaStream_t` or `hipStream_t`, for launching kernels. It is valid as long as `stream`.
enum hetmem_status hetmem_stream_get_native(const struct hetmem_stream *stream,
                                            void **out);

// Waits for the work queued so far, for up to `timeout_ms`, or for ever if that is negative.
enum hetmem_status hetmem_stream_synchronize(const struct hetmem_stream *stream,
                                             int64_t timeout_ms);

// Gives up the handle. The stream itself stays for as long as a pool or a block needs it.
enum hetmem_status hetmem_stream_destroy(struct hetmem_stream *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HETMEM_H */
