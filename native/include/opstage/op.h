/* The C interface between opstage and an op library. It stands alone: link to nothing.
 *
 * A library exports one function, `opstage_query`, which this header defines. Structs begin
 * with their size and grow only at the end, so a compiled library keeps working with later hosts.
 */
#ifndef OPSTAGE_OP_H
#define OPSTAGE_OP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Raised when the host's table grows: a host refuses a library built for a later version. */
#ifndef OPSTAGE_ABI_VERSION
#define OPSTAGE_ABI_VERSION 2
#endif

/* Element types, numbered as in ONNX. */
enum {
  OPSTAGE_FLOAT32 = 1,
  OPSTAGE_UINT8 = 2,
  OPSTAGE_INT8 = 3,
  OPSTAGE_UINT16 = 4,
  OPSTAGE_INT16 = 5,
  OPSTAGE_INT32 = 6,
  OPSTAGE_INT64 = 7,
  OPSTAGE_STRING = 8,
  OPSTAGE_BOOL = 9,
  OPSTAGE_FLOAT16 = 10,
  OPSTAGE_FLOAT64 = 11,
  OPSTAGE_UINT32 = 12,
  OPSTAGE_UINT64 = 13,
  OPSTAGE_COMPLEX64 = 14, /* ONNX Runtime has no tensors of these two. */
  OPSTAGE_COMPLEX128 = 15,
  OPSTAGE_BFLOAT16 = 16,
  OPSTAGE_FLOAT8_E4M3FN = 17,
  OPSTAGE_FLOAT8_E4M3FNUZ = 18,
  OPSTAGE_FLOAT8_E5M2 = 19,
  OPSTAGE_FLOAT8_E5M2FNUZ = 20
};

/* A failure, made by `error`. NULL is success. Returning one hands it back to the host. */
typedef struct opstage_status opstage_status;
/* A node's attributes. They, and their tensors, outlive the node's instance. */
typedef struct opstage_attributes opstage_attributes;
/* A node's constant inputs. They, and their tensors, outlive the node's instance too. */
typedef struct opstage_constants opstage_constants;
/* One call of `execute`. Any thread may use it until that call has returned and been joined. */
typedef struct opstage_context opstage_context;
/* One call of `infer_shapes`. */
typedef struct opstage_shapes opstage_shapes;
/* An in-order queue of work. The host owns it, and keeps it until the executor stops. */
typedef struct opstage_stream opstage_stream;
/* A point in a stream's queue. Valid as long as the context that recorded it. */
typedef struct opstage_event opstage_event;
/* Where `serialize` writes. */
typedef struct opstage_writer opstage_writer;

/* Bytes, which need not end in a NUL and may hold some. */
typedef struct opstage_string {
  const char* data;
  size_t size;
} opstage_string;

/* A dense, row-major tensor, owned by the host. */
typedef struct opstage_tensor {
  size_t struct_size;
  void* data; /* For strings, an array of opstage_string; NULL in a string output. */
  const int64_t* shape;
  size_t count; /* Of elements. */
  int32_t rank;
  int32_t type;
} opstage_tensor;

typedef opstage_status* (*opstage_work)(void* data);
typedef opstage_status* (*opstage_range_work)(void* data, size_t begin, size_t end);
typedef void (*opstage_cleanup)(void* data);

/* The host's services. The table lives as long as the process.
 *
 * Where a service "fails", it returns NULL or 0 and the request fails with the reason, whatever the
 * op then returns. The op has only to stop.
 */
typedef struct opstage_host {
  size_t struct_size;
  uint32_t abi_version;

  /* Copies the message. */
  opstage_status* (*error)(const char* message);

  /* NULL if absent. A number or string has rank 0 and a list of them rank 1, as int64, float32 or
   * string. `index` picks from a list of tensors, and is 0 otherwise. */
  const opstage_tensor* (*attribute)(const opstage_attributes*, const char* name, size_t index);

  /* Inputs are read-only, and NULL where the node leaves one out. */
  size_t (*input_count)(opstage_context*);
  const opstage_tensor* (*input)(opstage_context*, size_t index);
  size_t (*output_count)(opstage_context*);
  /* 0 where the node leaves the output out. */
  int32_t (*output_type)(opstage_context*, size_t index);
  /* Allocates an output, uninitialised. The op must make each one that the node has. May fail. */
  const opstage_tensor* (*output)(opstage_context*, size_t index, const int64_t* shape,
                                  size_t rank);
  /* Copies one element into a string output. May fail. */
  int (*set_string)(opstage_context*, size_t index, size_t element, const char* data, size_t size);

  /* Memory is aligned to 64 bytes and counts towards the model's limit. Each of these may fail. */
  /* Uninitialised, and valid as long as the context. */
  void* (*workspace)(opstage_context*, size_t bytes);
  /* Zeroed at first; the same for this node and key until it is released or the executor stops.
   * It cannot grow. */
  void* (*persistent)(opstage_context*, const char* key, size_t bytes);
  /* A read-only copy of `data`, where the op's work can read it. Valid as long as the context. */
  const void* (*arguments)(opstage_context*, const void* data, size_t bytes);

  /* Nonzero once nobody wants this run's answer. */
  int (*cancelled)(opstage_context*);

  /* Shape inference. An input has no data, and is NULL if the node leaves it out. Its rank is -1 if
   * that is unknown or it is a scalar, which ONNX Runtime cannot tell apart. A negative size stands
   * for one known only at run time: pass it on unchanged to keep its name, or give -1. */
  size_t (*shapes_input_count)(opstage_shapes*);
  const opstage_tensor* (*shapes_input)(opstage_shapes*, size_t index);
  size_t (*shapes_output_count)(opstage_shapes*);
  void (*shapes_set_output)(opstage_shapes*, size_t index, const int64_t* shape, size_t rank);

  /* The current run's main stream. Work launched on it runs before `launch` returns. */
  opstage_stream* (*stream)(opstage_context*);
  /* The executor's stream for this key, created on first use. NULL, without failing the request,
   * if the key is null or empty or the back end refuses. Keys that start "opstage-" are reserved.
   */
  opstage_stream* (*attached_stream)(opstage_context*, const char* key);
  /* Unique in the process. */
  uint64_t (*stream_id)(opstage_stream*);
  /* Queues work, which is joined before the node's outputs are used. Its error fails this request.
   * `cleanup`, if given, is called once in every case. Fails on a null stream. */
  int (*launch)(opstage_context*, opstage_stream*, opstage_work, opstage_cleanup, void* data);
  /* The same, but the work may outlive the run, so it may touch only the op's instance and
   * persistent memory. Its error is logged. Fails unless the stream is an attached one. */
  int (*launch_background)(opstage_context*, opstage_stream*, opstage_work, opstage_cleanup,
                           void* data);
  /* Waits for what this call launched on a stream, or on all if it is null. Returns 0 if the
   * request has failed. */
  int (*join)(opstage_context*, opstage_stream*);
  /* Marks all that is queued on a stream so far. Fails on a null stream. */
  opstage_event* (*record)(opstage_context*, opstage_stream*);
  /* Holds a stream's later work until the event is reached. Fails on a null argument. */
  int (*wait)(opstage_context*, opstage_stream*, opstage_event*);
  /* Covers [0, count) with ranges, on the threads that this run has. May fail. */
  int (*parallel_for)(opstage_context*, size_t count, opstage_range_work, void* data);

  /* Appends to the state that `serialize` gives. */
  void (*write)(opstage_writer*, const void* data, size_t size);

  /* The back end's own handle: on CUDA, a CUstream. */
  void* (*stream_handle)(opstage_stream*);

  /* Since version 2. */

  /* An input that the graph fixes: read-only, and in the host's memory even on a GPU. NULL if the
   * node leaves it out, or if it is computed or a caller can give it. */
  const opstage_tensor* (*constant)(const opstage_constants*, size_t index);
  /* Forgets a key, so that `persistent` makes new memory for it. The old memory is freed once the
   * node's calls that have begun, and the work that they launch, have ended. May fail. */
  int (*release_persistent)(opstage_context*, const char* key);
} opstage_host;

enum {
  /* One instance may execute on several threads at once, and instances may be set up and destroyed
   * at once. Otherwise `create`, `prepare`, `serialize`, `deserialize` and `destroy` take turns
   * with those of the library's other ops that lack this flag. */
  OPSTAGE_THREAD_SAFE = 1,
  /* Requests may be joined along the first axis: a row of each output depends on no other row of
   * the joined inputs, nor on earlier calls, and executing a row again does no harm. */
  OPSTAGE_ROW_WISE = 2
};

/* An op. Only `execute` is required. None of these may let an exception out. */
typedef struct opstage_op {
  size_t struct_size;
  const char* domain;
  const char* name;
  const char* signature;
  uint64_t flags;
  opstage_status* (*execute)(void* self, opstage_context*);
  /* Makes one node's instance. Without it, `self` is NULL. */
  opstage_status* (*create)(const opstage_attributes*, void** self);
  void (*destroy)(void* self);
  opstage_status* (*infer_shapes)(const opstage_attributes*, opstage_shapes*);
  /* Costly set-up, once after `create`. `deserialize` replaces it when a package has the state. */
  opstage_status* (*prepare)(void* self);
  opstage_status* (*serialize)(const void* self, opstage_writer*);
  opstage_status* (*deserialize)(void* self, const void* data, size_t size);
  /* A static kernel executes on the generic op's instance, so the two must agree on these. */
  size_t instance_size;
  size_t instance_alignment;
  /* Replaces `execute` on a CUDA device. Tensors and memory are then on that device, and launched
   * work runs at once, to queue kernels. Each stream that the call asks for or launches on follows
   * the main stream's work so far, and a join holds up the main stream, not the caller. */
  opstage_status* (*execute_cuda)(void* self, opstage_context*);
  /* Replaces `prepare`, for an op that reads its node's constant inputs. */
  opstage_status* (*prepare_constants)(void* self, const opstage_constants*);
} opstage_op;

typedef struct opstage_library {
  size_t struct_size;
  uint32_t abi_version;
  const opstage_op* const* ops;
  size_t op_count;
} opstage_library;

/* What a pluggable allocator's `stats` hook may overwrite. It arrives with opstage's own figures.
 */
typedef struct opstage_memory_stats {
  size_t struct_size;
  uint64_t allocated_bytes;
  uint64_t peak_allocated_bytes;
  uint64_t reserved_bytes;
  uint64_t peak_reserved_bytes;
} opstage_memory_stats;

#ifndef OPSTAGE_HOST
/* The host's table, from the time it first queries this library. Weak and hidden: a library has
 * one, however many of its files include this header. */
__attribute__((weak, visibility("hidden"))) const opstage_host* opstage_api;

/* The linker gathers a pointer to each op between these two. */
extern const opstage_op* const __start_opstage_ops[] __attribute__((weak, visibility("hidden")));
extern const opstage_op* const __stop_opstage_ops[] __attribute__((weak, visibility("hidden")));

__attribute__((weak, visibility("default"))) void opstage_query(const opstage_host* host,
                                                                opstage_library* library);
void opstage_query(const opstage_host* host, opstage_library* library) {
  if (!opstage_api) opstage_api = host; /* Ops may be reading it when a later model queries. */
  library->abi_version = OPSTAGE_ABI_VERSION;
  library->ops = __start_opstage_ops;
  library->op_count = (size_t)(__stop_opstage_ops - __start_opstage_ops);
}

#if defined(__has_attribute) && __has_attribute(retain) && !defined(__CUDACC__)
#define OPSTAGE_KEEP_(name, alignment) \
  __attribute__((used, retain, section(name), aligned(alignment)))
#else
#define OPSTAGE_KEEP_(name, alignment) __attribute__((used, section(name), aligned(alignment)))
#endif

/* Lists the opstage_op variable `op` in this library, and describes it in an ELF note that can be
 * read without running any code. The three texts are string literals. */
#define OPSTAGE_REGISTER(op, domain, name, signature) OPSTAGE_REGISTER_(op, domain, name, signature)
#define OPSTAGE_REGISTER_(op, domain, name, signature)                \
  OPSTAGE_KEEP_(".note.opstage", 4)                                   \
  static const struct {                                               \
    uint32_t owner_size, size, type;                                  \
    char owner[8];                                                    \
    uint32_t abi_version;                                             \
    char texts[sizeof(domain "\0" name "\0" signature)];              \
  } opstage_note_##op = {8,                                           \
                         4 + sizeof(domain "\0" name "\0" signature), \
                         1,                                           \
                         "opstage",                                   \
                         OPSTAGE_ABI_VERSION,                         \
                         domain "\0" name "\0" signature};            \
  OPSTAGE_KEEP_("opstage_ops", sizeof(void*)) static const opstage_op* opstage_entry_##op = &op

/* Older C compilers only warn of a function with the wrong type, which would crash when called. */
#ifdef __cplusplus
#define OPSTAGE_STRICT_
#else
#define OPSTAGE_STRICT_ _Pragma("GCC diagnostic error \"-Wincompatible-pointer-types\"")
#endif

/* Defines an op in C. The rest are designated members: `.execute = run, .create = make`. */
/* clang-format off */
#define OPSTAGE_C_OP(id, op_domain, op_name, op_signature, ...)                 \
  _Pragma("GCC diagnostic push") OPSTAGE_STRICT_                                \
  static const opstage_op opstage_op_##id = {.struct_size = sizeof(opstage_op), \
                                             .domain = op_domain,               \
                                             .name = op_name,                   \
                                             .signature = op_signature,         \
                                             __VA_ARGS__};                      \
  _Pragma("GCC diagnostic pop")                                                 \
  OPSTAGE_REGISTER(opstage_op_##id, op_domain, op_name, op_signature)
/* clang-format on */
#endif /* OPSTAGE_HOST */

#ifdef __cplusplus
}
#endif

#endif
