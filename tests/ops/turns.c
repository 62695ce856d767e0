/* Ops whose set-up and teardown report to a page of memory that the test shares with them. */
#include <opstage/op.h>
#include <unistd.h>

/* While `hold` is set, `prepare` does not return. */
typedef struct {
  _Atomic int64_t inside, overlaps, steps, hold;
} Board;

static opstage_status* step(Board* board, int may_hold) {
  board->overlaps += board->inside++ > 0;
  do {
    usleep(2000);
  } while (may_hold && board->hold);
  --board->inside; /* First, so that a step that is counted is never seen inside. */
  ++board->steps;
  return NULL;
}

static opstage_status* create(const opstage_attributes* attributes, void** self) {
  *self = *(void**)opstage_api->attribute(attributes, "board", 0)->data;
  return step(*self, 0);
}

static opstage_status* prepare(void* self) { return step(self, 1); }

static opstage_status* serialize(const void* self, opstage_writer* writer) {
  opstage_api->write(writer, "x", 1);
  return step((Board*)self, 0);
}

static opstage_status* deserialize(void* self, const void* data, size_t size) {
  return step(self, 0);
}

static void destroy(void* self) { step(self, 0); }

static opstage_status* execute(void* self, opstage_context* ctx) {
  const opstage_tensor* y = opstage_api->output(ctx, 0, NULL, 0);
  if (y) *(float*)y->data = 1;
  return NULL;
}

#define MEMBERS                                                                     \
  .execute = execute, .create = create, .prepare = prepare, .serialize = serialize, \
  .deserialize = deserialize, .destroy = destroy
OPSTAGE_C_OP(one, "demo", "One", "-> float32", MEMBERS);
OPSTAGE_C_OP(other, "demo", "Other", "-> float32", MEMBERS);
OPSTAGE_C_OP(safe, "demo", "Safe", "-> float32", MEMBERS, .flags = OPSTAGE_THREAD_SAFE);
