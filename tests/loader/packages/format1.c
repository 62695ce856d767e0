/* The op in format1.opstage: y = x + offset, where the offset is its state. That package, and the
 * kernel in tests/packages/format1, are frozen: never make them again. The kernel (shift.bin) was
 * built with -march=x86-64 in place of -march=native, so that any x86-64 processor runs it.
 *
 *   echo 'int help(void) { return 0; }' | cc -O2 -s -shared -fPIC -xc - -o libhelper.so
 *   cc -O2 -s -shared -fPIC -I"$(opstage include-dir)" format1.c -L. -lhelper -o libshift.so
 */
#include <opstage/op.h>
#include <stdlib.h>
#include <string.h>

int help(void);

#ifdef OPSTAGE_STATIC
#define MARK 1000
#else
#define MARK 0
#endif

static opstage_status* create(const opstage_attributes* attributes, void** self) {
  *self = calloc(1, sizeof(float));
  return *self ? NULL : opstage_api->error("out of memory");
}

static opstage_status* prepare(void* self) {
  const char* offset = getenv("SHIFT_OFFSET");
  if (!offset) return opstage_api->error("SHIFT_OFFSET is not set");
  *(float*)self = strtof(offset, NULL);
  return NULL;
}

static opstage_status* serialize(const void* self, opstage_writer* writer) {
  opstage_api->write(writer, self, sizeof(float));
  return NULL;
}

static opstage_status* deserialize(void* self, const void* data, size_t size) {
  if (size != sizeof(float)) return opstage_api->error("the state is not one float");
  memcpy(self, data, size);
  return NULL;
}

static opstage_status* execute(void* self, opstage_context* ctx) {
  const opstage_tensor* x = opstage_api->input(ctx, 0);
  const opstage_tensor* y = opstage_api->output(ctx, 0, x->shape, x->rank);
  for (size_t i = 0; y && i < x->count; ++i) {
    ((float*)y->data)[i] = ((const float*)x->data)[i] + *(float*)self + MARK + help();
  }
  return NULL;
}

OPSTAGE_C_OP(shift, "demo", "Shift", "float32 -> float32", .execute = execute, .create = create,
             .destroy = free, .prepare = prepare, .serialize = serialize,
             .deserialize = deserialize);
