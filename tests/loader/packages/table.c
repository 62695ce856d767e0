/* demo::Table adds a number that `prepare` works out, and keeps as its state. The attribute `mode`
 * makes it misbehave. If $TABLE_LOG is set, each step appends a letter to that file. */
#include <opstage/op.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef BASE
#define BASE 0
#endif
int help(void); /* For a BASE that comes from a dependency. */

enum { NORMAL, EMPTY, FAILING, WAITING };
typedef struct {
  int64_t seed, mode;
  float value;
} Table;

static void note(char step) {
  FILE* log = getenv("TABLE_LOG") ? fopen(getenv("TABLE_LOG"), "a") : NULL;
  if (log) fputc(step, log), fclose(log);
}

__attribute__((constructor)) static void loaded(void) { note('L'); }

static int64_t number(const opstage_attributes* attributes, const char* name) {
  const opstage_tensor* found = opstage_api->attribute(attributes, name, 0);
  return found ? *(int64_t*)found->data : 0;
}

static void wait_if_asked(const Table* table) {
  while (table->mode == WAITING && access(getenv("TABLE_GO"), F_OK)) usleep(1000);
}

static opstage_status* create(const opstage_attributes* attributes, void** self) {
  Table* table = *self = malloc(sizeof(Table));
  *table = (Table){number(attributes, "seed"), number(attributes, "mode"), -1};
  return NULL;
}

static void destroy(void* self) { note('x'), free(self); }

static opstage_status* prepare(void* self) {
  note('p');
  ((Table*)self)->value = ((Table*)self)->seed * ((Table*)self)->seed;
  return NULL;
}

static opstage_status* serialize(const void* self, opstage_writer* writer) {
  const Table* table = self;
  note('s');
  wait_if_asked(table);
  if (table->mode == FAILING) return opstage_api->error("the table is too shy");
  if (table->mode != EMPTY) opstage_api->write(writer, &table->value, sizeof(float));
  return NULL;
}

static opstage_status* deserialize(void* self, const void* data, size_t size) {
  note('d');
  wait_if_asked(self);
  if (size != sizeof(float)) return opstage_api->error("the state is not one float");
  memcpy(&((Table*)self)->value, data, size);
  return NULL;
}

static opstage_status* execute(void* self, opstage_context* ctx) {
  const opstage_tensor* x = opstage_api->input(ctx, 0);
  const opstage_tensor* y = opstage_api->output(ctx, 0, x->shape, x->rank);
  for (size_t i = 0; y && i < x->count; ++i) {
    ((float*)y->data)[i] = ((float*)x->data)[i] + ((Table*)self)->value + BASE;
  }
  return NULL;
}

OPSTAGE_C_OP(table, "demo", "Table", "float32 -> float32", .execute = execute, .create = create,
             .destroy = destroy, .prepare = prepare, .serialize = serialize,
             .deserialize = deserialize, .flags = OPSTAGE_THREAD_SAFE);
