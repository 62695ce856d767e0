// demo::Script through the C++ wrapper. scripts.py says what each step does.
#include <algorithm>
#include <opstage/op.hpp>

#include "script_steps.h"

struct Other {
  int64_t destroyed, bumps = 0;

  explicit Other(const opstage::Attributes& attrs) : destroyed(attrs.get<int64_t>("destroyed")) {}
  ~Other() { add(destroyed, 1); }
  void execute(opstage::Context& ctx);
};

struct Script : Other {
  using Other::Other;
  static constexpr bool thread_safe = true;
};

// What a script has at hand. Launched work gets a copy.
struct Frame {
  Other* self;
  opstage::Context* ctx;
  int64_t *out, *workspace = nullptr, *persistent = nullptr;
  const int64_t* arguments = nullptr;
  opstage::Event event = {};

  opstage::Stream stream(int64_t key) const {
    return key == MAIN ? ctx->stream() : ctx->attached_stream(reinterpret_cast<const char*>(key));
  }

  void play(int64_t address) {
    for (auto* step = reinterpret_cast<const Step*>(address); step->code != END; ++step) {
      const int64_t a = step->a, b = step->b;
      const auto later = [copy = *this, b] { Frame(copy).play(b); };
      switch (step->code) {
        case ID:
          out[b] = static_cast<int64_t>(stream(a).id());
          break;
        case LAUNCH:
          ctx->launch(stream(a), later);
          break;
        case BACKGROUND:
          ctx->launch_background(stream(a), later);
          break;
        case JOIN:
          ctx->join(stream(a));
          break;
        case RECORD:
          event = ctx->record(stream(a));
          break;
        case WAIT:
          ctx->wait(stream(a), event);
          break;
        case PARALLEL:
          ctx->parallel_for(a, [&](size_t) { later(); });
          break;
        case WORKSPACE:
          std::fill_n(workspace = ctx->workspace<int64_t>(a / 8), a / 8, b);
          arguments = ctx->arguments(b);
          break;
        case RECALL:
          add(a, *workspace + *arguments);
          break;
        case PERSISTENT:
          persistent = ctx->persistent<int64_t>("state", a / 8);
          break;
        case RELEASE:
          ctx->release_persistent("state");
          break;
        case BUMP:
          ++self->bumps;
          store(a, ++*persistent);
          break;
        case UNTIL_CANCELLED:
          while (!ctx->cancelled()) usleep(200);
          break;
        case FAIL:
          throw std::runtime_error(reinterpret_cast<const char*>(a));
        default:
          if (!play_plain(step, out)) throw std::runtime_error("the flag was never raised");
      }
    }
  }
};

void Other::execute(opstage::Context& ctx) {
  auto y = ctx.output<int64_t>(0, {CELLS});
  std::fill(y.begin(), y.end(), 0);
  Frame{this, &ctx, y.data()}.play(ctx.input<int64_t>(0)[0]);
}

OPSTAGE_OP(Script, "demo", "Script", "int64 -> int64");
OPSTAGE_OP(Other, "demo", "Other", "int64 -> int64");
