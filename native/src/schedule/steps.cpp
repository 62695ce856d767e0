#include "schedule/steps.hpp"

#include <ranges>

#include "memory/tensors.hpp"
#include "schedule/executor.hpp"

namespace opstage {
namespace {

// State that is only read, and has this many bytes a row, stays joined from one step to the next.
constexpr size_t kPackFrom = 64 << 10;
// A cache is charged to the model's account this many positions at a time.
constexpr int64_t kChargeUnit = 16;

template <class Number>
Value table(int type, int64_t rows, int64_t columns, Number number) {
  Value made = new_tensor(type, {rows, columns});
  auto write = [&]<class T>(T* to) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) *to++ = T(number(row, column));
    }
  };
  type == OPSTAGE_INT64     ? write(static_cast<int64_t*>(made.data))
  : type == OPSTAGE_INT32   ? write(static_cast<int32_t*>(made.data))
  : type == OPSTAGE_FLOAT32 ? write(static_cast<float*>(made.data))
                            : write(static_cast<bool*>(made.data));
  return made;
}

class StepRun {
 public:
  StepRun(Sequencer& sequencer, Job& job)
      : sequencer_(sequencer),
        plan_(sequencer.plan),
        job_(job),
        carrier_(job),
        rows_(job.tickets.size()) {
    for (int64_t row = 0; row < rows_; ++row) {
      steps_.push_back(&job.request(row));
      steps_.back()->unfinished = false;
      past_ = std::max(past_, position(row));
    }
    order_rows();
    const Sequence& lead = sequence(0);
    const int64_t usual = sequencer.claims->open > 1 ? Sequencer::kChunk : Sequencer::kLoneChunk;
    const int64_t chunk = lead.probe ? lead.probe : usual;
    tokens_ = lead.chunked ? std::min(chunk, lead.tokens - lead.done) : lead.tokens;
  }

  void run() {
    take_inputs();
    for (const Output& output : steps_[0]->outputs) {
      if (!sequencer_.carry_of[output.index]) arguments_.outputs.push_back({output.index});
    }
    const size_t given = arguments_.inputs.size(), wanted = arguments_.outputs.size();
    for (int64_t row = 0; sequencer_.in_place && row < rows_; ++row) charge(row);
    for (size_t i = 0; i < plan_.carried.size(); ++i) {
      const Carry& carry = plan_.carried[i];
      arguments_.inputs.push_back({carry.input, carry.in_place ? line_up(i) : gather(i)});
      Output& output = arguments_.outputs.emplace_back(Output{carry.output});
      if (carry.in_place) output.target = arguments_.inputs.back().value, output.direct = true;
      output.stays = carrier_.gpu;
    }
    supply();
    job_.executor->run_graph(job_, arguments_);
    for (int64_t row = 0; row < rows_; ++row) {
      sequence(row).next.values.assign(plan_.carried.size(), {});
      sequence(row).next.position = position(row) + tokens_;
    }
    for (size_t i = 0; i < plan_.carried.size(); ++i) {
      if (plan_.carried[i].in_place) continue;
      scatter(i, arguments_.inputs[given + i].value.shape, arguments_.outputs[wanted + i].value);
      arguments_.inputs[given + i].value = arguments_.outputs[wanted + i].value = {};
    }
    arguments_.outputs.resize(wanted);
    if (rows_ > 1) carrier_.finish();
    if (tokens_ < sequence(0).tokens) {
      if (!add_chunk()) return;
    } else {
      share_out();
    }
    for (int64_t row = 0; row < rows_; ++row) check(row);
    for (int64_t row = 0; row < rows_; ++row) complete(*steps_[row]);
  }

 private:
  Sequence& sequence(int64_t row) const { return *steps_[row]->sequence; }
  int64_t position(int64_t row) const { return sequence(row).kept.position + sequence(row).done; }
  // What this run starts from.
  std::vector<Value>& held(int64_t row) const {
    return sequence(row).done ? sequence(row).part : sequence(row).kept.values;
  }

  // In the order in which their large state lies, so that it need not move if it is in line.
  void order_rows() {
    for (size_t i = 0; rows_ > 1 && i < plan_.carried.size(); ++i) {
      const bool in_place = plan_.carried[i].in_place;
      if (!in_place && !sequencer_.habits[i].rests) continue;
      return void(std::ranges::stable_sort(steps_, {}, [&](Request* step) {
        const Sequence& own = *step->sequence;
        if (!in_place) return uintptr_t(own.kept.values[i].data);
        return own.cache[i] ? uintptr_t(own.cache[i]->data()) : 0;
      }));
    }
  }

  void take_inputs() {
    if (rows_ > 1) {
      std::vector<Layout::Part> parts;
      for (const Request* step : steps_) parts.push_back({step, 0, 1, 1});
      arguments_.inputs = sequencer_.layout->join(parts, 1).inputs;
      return;
    }
    arguments_.inputs = steps_[0]->inputs;
    for (auto& [index, value] : arguments_.inputs) {
      if (tokens_ == sequence(0).tokens || !std::ranges::count(plan_.tokens, index)) continue;
      Shape box = value.shape;
      box[1] = tokens_;
      Value part = new_tensor(value.type, box);
      copy_box(part, 0, value, sequence(0).done, 1, box);
      value = std::move(part);
    }
  }

  // A cache that is updated in place has its padding last, and any other has it first.
  void supply() {
    const auto& inputs = job_.executor->graph().inputs;
    auto add = [&](size_t input, int64_t columns, auto number) {
      arguments_.inputs.push_back({input, table(inputs[input].type, rows_, columns, number)});
    };
    auto level = [&](const Request* step) { return step->sequence->kept.position == past_; };
    if (plan_.mask && !(plan_.own_mask && (rows_ == 1 || std::ranges::all_of(steps_, level)))) {
      add(*plan_.mask, past_ + tokens_, [&](int64_t row, int64_t at) {
        return sequencer_.in_place ? at < position(row) + tokens_ : at >= past_ - position(row);
      });
    }
    if (plan_.positions) {
      add(*plan_.positions, tokens_, [&](int64_t row, int64_t at) { return position(row) + at; });
    }
    if (plan_.later) {
      Value later = new_tensor(OPSTAGE_BOOL, {1});
      *static_cast<bool*>(later.data) = past_ > 0;
      arguments_.inputs.push_back({*plan_.later, std::move(later)});
    }
  }

  void charge(int64_t row) {
    Sequence& own = sequence(row);
    if (position(row) + tokens_ <= own.charged) return;
    const int64_t end =
        std::min<int64_t>(round_up(position(row) + tokens_, kChargeUnit), plan_.capacity);
    own.charges.push_back(
        job_.executor->account().charge(sequencer_.cache_bytes(end - own.charged)));
    own.charged = end;
  }

  Value line_up(size_t index) {
    const Carry& carry = plan_.carried[index];
    Value whole{Value::Kind::tensor, carry.type, sequencer_.cache_shape(carry)};
    std::vector<Pages*> all;
    for (int64_t row = 0; row < rows_; ++row) {
      auto& pages = sequence(row).cache[index];
      if (!pages) {
        pages = std::make_unique<Pages>(byte_size(carry.type, whole.shape));
        whole.data = pages->data();
        const Value initial = std::exchange(sequence(row).kept.values[index], {});
        if (initial.data) copy_box(whole, 0, initial, 0, 0, initial.shape);
      }
      all.push_back(pages.get());
    }
    Pages::line_up(all);
    whole.data = all[0]->data(), whole.shape[0] = rows_;
    return whole;
  }

  Value gather(size_t index) {
    const Carry& carry = plan_.carried[index];
    std::vector<Value*> all;
    for (int64_t row = 0; row < rows_; ++row) {
      Value& own = *all.emplace_back(&held(row)[index]);
      if (own.kind == Value::Kind::none) own = carrier_.allocate(carry.type, carry.zeros, true);
      if (carrier_.gpu) own = carrier_.to_device(own);
    }
    if (rows_ == 1) return *all[0];
    Shape shape = all[0]->shape;
    bool padded = false;
    for (const Value* own : all) {
      if (own->shape == shape) continue;
      Shape other = own->shape;
      if (carry.length && plan_.mask) other.at(*carry.length) = shape[*carry.length] = past_;
      if (other != shape || (carry.length && own->shape[*carry.length] > past_)) {
        throw Error("the steps of a batch do not go together");
      }
      padded = true;
    }
    const bool packs = sequencer_.habits[index].rests && !padded && carry.rows == 0 &&
                       byte_size(carry.type, shape) >= kPackFrom && !carrier_.gpu;
    shape[*carry.rows] = rows_;
    if (packs) {
      pack(all, job_.executor->account());
      return {Value::Kind::tensor, carry.type, shape, all[0]->data};
    }
    Value joined = carrier_.allocate(carry.type, shape, padded);
    for (int64_t row = 0; row < rows_; ++row) {
      const Shape& box = all[row]->shape;
      const int64_t padding = padded ? past_ - box[*carry.length] : 0;
      carrier_.copy(carry, box, joined, {row, padding}, *all[row], {});
    }
    return joined;
  }

  void scatter(size_t index, const Shape& given, Value& made) {
    const Carry& carry = plan_.carried[index];
    if (made.kind != Value::Kind::tensor || element_count(made.shape) == 0) {
      if (element_count(given)) sequencer_.habits[index].rests = true;
      for (int64_t row = 0; row < rows_; ++row) {
        sequence(row).next.values[index] = held(row)[index];
      }
      return;
    }
    auto fits = [&](size_t axis) {
      return axis == carry.length || made.shape[axis] == given[axis];
    };
    const auto axes = std::views::iota(size_t(0), given.size());
    if (made.shape.size() != given.size() || !std::ranges::all_of(axes, fits)) {
      const std::string how = "had shape " + spell(made.shape) + " for a state of " + spell(given);
      if (rows_ > 1) throw Misfit{carry.output, how, false};
      throw Error("output '" + job_.executor->graph().outputs[carry.output] + "' " + how +
                  ", so it cannot be carried");
    }
    const int64_t before = carry.length ? given[*carry.length] : 0;
    const bool grew = before && before == past_ && made.shape[*carry.length] == past_ + tokens_;
    if (grew) sequencer_.habits[index].grows = true;
    if (rows_ == 1) return void(sequence(0).next.values[index] = std::move(made));
    for (int64_t row = 0; row < rows_; ++row) {
      const Shape& own = sequence(row).kept.values[index].shape;
      const int64_t padding = carry.length ? before - own[*carry.length] : 0;
      if (padding && !grew) throw Misfit{carry.output, "had shape " + spell(made.shape), true};
      Shape box = made.shape;
      box[*carry.rows] = 1;
      if (padding) box[*carry.length] -= padding;
      Value& next = sequence(row).next.values[index] = carrier_.allocate(carry.type, box, false);
      carrier_.copy(carry, box, next, {}, made, {row, padding});
    }
  }

  template <class Visit>
  void each_output(Request& step, Visit visit) {
    auto made = arguments_.outputs.begin();
    for (Output& output : step.outputs) {
      if (!sequencer_.carry_of[output.index]) visit(output.value, *made++);
    }
  }

  void share_out() {
    if (rows_ == 1) {
      return each_output(*steps_[0], [](Value& own, Output& made) { own = std::move(made.value); });
    }
    const Layout& layout = *sequencer_.layout;
    if (auto misfit = layout.misfit(arguments_, rows_, 1, false)) throw *misfit;
    for (int64_t row = 0; row < rows_; ++row) {
      each_output(*steps_[row], [&](Value& own, const Output& made) {
        own = new_tensor(made.value.type, layout.shape_for(made, rows_, 1, std::nullopt));
        copy_box(own, 0, made.value, row, *layout.outputs[made.index].rows, own.shape);
      });
    }
  }

  // Whether the step is whole now. If not, it goes to the back of the queue.
  bool add_chunk() {
    Sequence& lead = sequence(0);
    bool fits = true;
    each_output(*steps_[0], [&](Value& own, const Output& made) {
      const size_t axis = *plan_.outputs[made.index].tokens;
      Shape whole = made.value.shape;
      if (!(fits &= axis < whole.size() && whole[axis] == tokens_)) return;
      whole[axis] = lead.tokens;
      if (lead.done == 0) own = new_tensor(made.value.type, whole);
      if (!(fits &= own.shape == whole)) return;
      copy_box(own, lead.done, made.value, 0, axis, made.value.shape);
    });
    lead.done += tokens_;
    // The output is not as the model declares it, so the prompt begins again, in one piece.
    if (!fits) lead.done = 0, lead.chunked = sequencer_.chunks = false;
    const bool whole = lead.done == lead.tokens;
    lead.part.clear();
    if (!whole && fits) lead.part = std::move(lead.next.values);
    steps_[0]->unfinished = !whole;
    return whole;
  }

  void check(int64_t row) {
    using Checks = Sequencer::Checks;
    if (rows_ == 1) return;
    const bool padded = plan_.mask && position(row) < past_;
    const Checks joined = sequencer_.joined_checks;
    const Checks checks = padded ? std::max(joined, sequencer_.padded_checks.load()) : joined;
    if (checks == Checks::none) return;
    if (checks == Checks::some && ++sequencer_.unproved_answers % Batcher::kCheckEvery) return;
    const auto& mate = steps_[(row + 1) % rows_]->inputs;
    const bool alike =
        std::ranges::equal(steps_[row]->inputs, mate, same_contents, &Input::value, &Input::value);
    sequence(row).company = {padded, padded || !alike};
    steps_[row]->unchecked = 1;
  }

  void complete(Request& step) try {
    if (step.cancelled) return;
    sequencer_.claim(*step.sequence, step.sequence->next.values);
    for (Output& output : step.outputs) {
      const auto carry = sequencer_.carry_of[output.index];
      if (carry) output.value = sequencer_.read(*step.sequence, *carry, false, carrier_);
    }
    const bool compared = step.unchecked || step.sequence->repeated;
    for (size_t i = 0; compared && i < plan_.carried.size(); ++i) {
      step.sequence->written.push_back(sequencer_.read(*step.sequence, i, true, carrier_));
    }
    step.completed();
  } catch (...) {
    step.sequence->next.values.clear();
    step.error = current_error(), step.unchecked = 0;
  }

  Sequencer& sequencer_;
  const StatePlan& plan_;
  Job& job_;
  const Carrier carrier_;
  const int64_t rows_;
  std::vector<Request*> steps_;    // In the order of their rows.
  int64_t past_ = 0, tokens_ = 0;  // The furthest position, and how many tokens each row adds.
  Arguments arguments_;
};

}  // namespace

void run_steps(Sequencer& sequencer, Job& job) try {
  StepRun(sequencer, job).run();
} catch (const Error& error) {
  if (job.executor->device->backend->gone()) throw Error(error.what(), Error::Kind::lost);
  throw;
}

}  // namespace opstage
