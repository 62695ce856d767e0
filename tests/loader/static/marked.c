/* Ops that show whether a static kernel ran: one adds MARK, where the generic build adds nothing.
 */
#include <opstage/op.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef OPSTAGE_STATIC
#undef MARK
#undef PADDING
#undef ON_LOAD
#define MARK 0
#elif !defined(MARK)
#define MARK 1
#endif
#ifndef PADDING
#define PADDING 0
#endif
#ifndef BIAS
#define BIAS 0
#endif
int help(void); /* For a BIAS that comes from a dependency. */

#ifdef ON_LOAD
__attribute__((constructor)) static void loaded(void) { ON_LOAD; }
#endif

static opstage_status* add(opstage_context* ctx, float number) {
  const opstage_tensor* x = opstage_api->input(ctx, 0);
  const opstage_tensor* y = opstage_api->output(ctx, 0, x->shape, x->rank);
  for (size_t i = 0; y && i < x->count; ++i) ((float*)y->data)[i] = ((float*)x->data)[i] + number;
  return NULL;
}

static opstage_status* mark(void* self, opstage_context* ctx) { return add(ctx, BIAS + MARK); }
OPSTAGE_C_OP(mark, "demo", "Mark", "float32, float32?, T? -> float32; T: int32|int64",
             .execute = mark, .flags = OPSTAGE_THREAD_SAFE);

static opstage_status* slow(void* self, opstage_context* ctx) {
  usleep(200);
  return add(ctx, MARK);
}
OPSTAGE_C_OP(slow, "demo", "Slow", "float32 -> float32", .execute = slow);

static opstage_status* create(const opstage_attributes* attributes, void** self) {
  *self = calloc(1, sizeof(void*));
  return NULL;
}

static opstage_status* count(void* self, opstage_context* ctx) {
  return add(ctx, 100 * ++*(int*)self + MARK);
}
OPSTAGE_C_OP(count, "demo", "Count", "float32 -> float32", .execute = count, .create = create,
             .destroy = free, .instance_size = sizeof(int) + PADDING);

/* Its first call leaves a pointer to that build's own data in the instance. */
static opstage_status* point(void* self, opstage_context* ctx) {
  static const float own = MARK;
  const float** kept = self;
  return add(ctx, *(*kept ? *kept : (*kept = &own)));
}
OPSTAGE_C_OP(point, "demo", "Point", "float32 -> float32", .execute = point, .create = create,
             .destroy = free);

static opstage_status* doze(void* data) {
  while (access(getenv("MARKED_GO"), F_OK)) usleep(1000);
  return NULL;
}

static opstage_status* behind(void* self, opstage_context* ctx) {
  if (MARK) {
    opstage_api->launch_background(ctx, opstage_api->attached_stream(ctx, "x"), doze, NULL, NULL);
  }
  return add(ctx, MARK);
}
OPSTAGE_C_OP(behind, "demo", "Behind", "float32 -> float32", .execute = behind);
