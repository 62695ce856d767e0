/* demo::Script through the C interface. scripts.py says what each step does. */
#define _GNU_SOURCE
#include <opstage/op.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "script_steps.h"

typedef struct {
  int64_t* destroyed;
  int64_t bumps;
} Script;

/* What a script has at hand. Launched work gets a copy. */
typedef struct {
  Script* self;
  opstage_context* ctx;
  const Step* steps;
  int64_t *out, *workspace, *persistent;
  const int64_t* arguments;
  opstage_event* event;
} Frame;

static opstage_status* play(void* data);

static opstage_status* play_each(void* data, size_t begin, size_t end) {
  opstage_status* status = NULL;
  for (; begin < end && !status; ++begin) status = play(data);
  return status;
}

static opstage_stream* stream_of(const Frame* f, int64_t key) {
  if (key == MAIN) return opstage_api->stream(f->ctx);
  return opstage_api->attached_stream(f->ctx, (const char*)key);
}

static opstage_status* play(void* data) {
  const opstage_host* api = opstage_api;
  Frame f = *(Frame*)data;
  for (const Step* step = f.steps; step->code != END; ++step) {
    int64_t a = step->a, b = step->b;
    f.steps = (const Step*)b;
    switch (step->code) {
      case ID: {
        opstage_stream* stream = stream_of(&f, a);
        f.out[b] = stream ? (int64_t)api->stream_id(stream) : 0;
        break;
      }
      case LAUNCH:
      case BACKGROUND: {
        Frame* copy = memcpy(malloc(sizeof f), &f, sizeof f);
        if (!(step->code == LAUNCH ? api->launch : api->launch_background)(f.ctx, stream_of(&f, a),
                                                                           play, free, copy))
          return NULL;
        break;
      }
      case JOIN:
        if (!api->join(f.ctx, a ? stream_of(&f, a) : NULL)) return NULL;
        break;
      case RECORD:
        if (!(f.event = api->record(f.ctx, stream_of(&f, a)))) return NULL;
        break;
      case WAIT:
        if (!api->wait(f.ctx, stream_of(&f, a), f.event)) return NULL;
        break;
      case PARALLEL:
        if (!api->parallel_for(f.ctx, (size_t)a, play_each, &f)) return NULL;
        break;
      case WORKSPACE:
        if (!(f.workspace = api->workspace(f.ctx, (size_t)a))) return NULL;
        if (!(f.arguments = api->arguments(f.ctx, &b, sizeof b))) return NULL;
        memset(f.workspace, 1, (size_t)a);
        *f.workspace = b;
        break;
      case RECALL:
        add(a, *f.workspace + *f.arguments);
        break;
      case PERSISTENT:
        if (!(f.persistent = api->persistent(f.ctx, "state", (size_t)a))) return NULL;
        break;
      case RELEASE:
        if (!api->release_persistent(f.ctx, "state")) return NULL;
        break;
      case BUMP:
        ++f.self->bumps;
        store(a, ++*f.persistent);
        break;
      case LOCATE:
        store(a, (int64_t)f.persistent);
        break;
      case UNTIL_CANCELLED:
        while (!api->cancelled(f.ctx)) usleep(200);
        break;
      case FAIL:
        return api->error((const char*)a);
      default:
        if (!play_plain(step, f.out)) return api->error("the flag was never raised");
    }
  }
  return NULL;
}

static opstage_status* execute(void* self, opstage_context* ctx) {
  const int64_t* x = opstage_api->input(ctx, 0)->data;
  const opstage_tensor* y = opstage_api->output(ctx, 0, &(int64_t){CELLS}, 1);
  if (!y) return NULL;
  memset(y->data, 0, CELLS * sizeof(int64_t));
  return play(&(Frame){.self = self, .ctx = ctx, .steps = (const Step*)*x, .out = y->data});
}

static opstage_status* create(const opstage_attributes* attributes, void** self) {
  Script* script = *self = calloc(1, sizeof(Script));
  script->destroyed = *(int64_t**)opstage_api->attribute(attributes, "destroyed", 0)->data;
  return NULL;
}

static void destroy(void* self) {
  add((int64_t)((Script*)self)->destroyed, 1);
  free(self);
}

OPSTAGE_C_OP(script, "demo", "Script", "int64 -> int64", .execute = execute, .create = create,
             .destroy = destroy, .flags = OPSTAGE_THREAD_SAFE);
OPSTAGE_C_OP(other, "demo", "Other", "int64 -> int64", .execute = execute, .create = create,
             .destroy = destroy);
